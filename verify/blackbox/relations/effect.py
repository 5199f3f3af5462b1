"""Every option must change something, somewhere."""

import inspect
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from types import CodeType

from truestep.verify.blackbox.case import InputCase
from truestep.verify.blackbox.cases import CONVOLUTION, CaseSource
from truestep.verify.blackbox.execution import Completed
from truestep.verify.blackbox.experiments import PARAMETERS, Agreed, Differed
from truestep.verify.blackbox.program import Experiment
from truestep.verify.blackbox.relations.base import Explanation, Relation
from truestep.verify.core.literals import keywords
from truestep.verify.core.request import Request
from truestep.verify.core.signature import CONVENTIONAL

_VERIFIER = Path(__file__).parent.parent
_CONSTRUCTORS = ("__init__", "__setstate__")


class Effect(Relation):
    """Many options act only beside another, late, or on some tensors. So one that does nothing in all that
    is tried is a fault only if its meaning is conventional, or if no code could read it."""

    name = "options"
    fault = "the option {option} has no effect"
    thins = False
    in_regions = False

    def __init__(self, cases: CaseSource, request: Request) -> None:
        super().__init__(cases, request)
        self._without_effect: set[str] = set()

    def inapplicable(self) -> str | None:
        return None if any(self.source.settings.values()) else "it has no options"

    def cases(self) -> Iterable[InputCase]:
        for name in (name for name, settings in self.source.settings.items() if settings):
            tried = (case for case in self._contexts(name) if self._acts(case))
            if (case := next(tried, None)) is None:
                self._without_effect.add(name)
                case = self._reproducing_case(name)
            yield case

    def _contexts(self, name: str) -> Iterator[InputCase]:
        source, base = self.source, self.base
        others = [x for x in source.single_options if name not in x]
        odd, half = source.odd_values, source.half("bfloat16").but(steps=4)
        tensors = [
            odd.tiny,
            odd.huge,
            base.but(shapes=(CONVOLUTION, (40, 36))),
            half,
            base.but(steps=60),
            odd.zero_gradients,
            odd.zero_parameters,
            odd.some_zeros,
        ]
        # A switch may need two other options, such as a decay and its decoupling.
        option_combinations = [
            *source.option_combinations,
            *({**x, "weight_decay": 0.1} for x in others if "weight_decay" in source.known),
        ]
        for setting in source.settings[name]:
            tried = [(base, x) for x in ({}, *option_combinations, *others)] + [
                (x, y) for x in tensors for y in source.few_options
            ]
            for case, options in tried:
                yield case.but(options={**options, **setting}, under_test=(name, setting[name])).without(name)
        for case in source.cross(source.few_options, [base, half]):
            setting = source.settings[name][0]
            yield case.but(options={**case.options, **setting}, under_test=(name, setting[name])).without(
                name
            )

    def _acts(self, case: InputCase) -> bool:
        outcome = self.runner.judge(self._experiment(case))
        return isinstance(outcome, Agreed) and outcome.moved

    def _experiment(self, case: InputCase) -> Experiment:
        assert case.under_test
        name, value = case.under_test
        actual = self.runner.plain(
            case.but(options={**case.options, name: value}), f"with {keywords({name: value})}"
        )
        return Experiment(case, actual, self.runner.plain(case, "without it"), PARAMETERS, must_differ=True)

    def experiment(self, case: InputCase) -> Experiment | None:
        assert case.under_test
        name, experiment = case.under_test[0], self._experiment(case)
        if name not in self._without_effect:
            return experiment if self.runner.agrees(experiment) else None
        # Keep the input on which the fixed option would act, so that the reproducer can pass.
        return experiment if case.but(seed=0) == self._reproducing_case(name).but(seed=0) else None

    def _reproducing_case(self, name: str) -> InputCase:
        plain, enablers = next(self._contexts(name)), ("momentum", "weight_decay")
        if name in (*enablers, "lr", "betas", "eps", "maximize"):
            return plain
        enabling = {
            key: value
            for x in enablers
            for each in self.source.settings.get(x, [])[:1]
            for key, value in each.items()
            if value
        }
        case = plain.but(options={**enabling, **plain.options})
        return case if self.source.runs({**case.options, **self.source.settings[name][0]}) else plain

    def _is_read_in_another_branch(self, case: InputCase) -> bool:
        """Whether code that runs would read the option from the group, in a branch that is not reached."""
        assert case.under_test
        name = case.under_test[0]
        remove = f"if step == 0:\n    del optimizer.param_groups[0][{name!r}]"
        called: set[CodeType] = set()
        before = sys.getprofile()
        sys.setprofile(lambda frame, event, argument: called.add(frame.f_code))
        try:
            ran = self.runner.run_afresh(case, self.runner.plain(case, before=remove))
        finally:
            sys.setprofile(before)
        stepping = [
            code
            for code in called
            if code.co_name not in _CONSTRUCTORS
            and not code.co_filename.startswith("<")
            and Path(code.co_filename).parent not in (_VERIFIER, _VERIFIER.with_name("core"))
        ]
        return isinstance(ran, Completed) and any(name in code.co_consts for code in stepping)

    def explain(self, case: InputCase, difference: Differed) -> Explanation | None:
        assert case.under_test
        name, ran = case.under_test[0], self.runner.run(self.base)
        cls = ran.optimizer.__class__ if isinstance(ran, Completed) else object
        if name == "lr" and self.runner.signature.defaults.get(name, 0) is None:
            return Explanation("trait", "it needs no lr, and ignores one that is given", general=False)
        if self._acts_on_gradients(case):
            summary = f"the option {name} has an effect only if .grad is not zeroed between steps"
            return Explanation("trait", summary, general=False)
        if name in CONVENTIONAL:
            if not self._is_read_in_another_branch(case):
                return None
        elif name not in _names_used(cls) and self._only_stored(case):
            return None
        return Explanation(
            "untested", f"the option {name} had no effect in any case that was tried", general=False
        )

    def _acts_on_gradients(self, case: InputCase) -> bool:
        """Some optimizers keep their momentum in `.grad`, and ask that it is never zeroed."""
        if self.runner.driver.needs != "gradients":
            return False
        adding = (
            "for p, g in zip(params, gradients[step]):\n    p.grad = g + (0 if p.grad is None else p.grad)"
        )
        usual = self._experiment(case)
        assert usual.expected
        kept = usual.but(actual=usual.actual.but(assign=adding), expected=usual.expected.but(assign=adding))
        outcome = self.runner.judge(kept)
        return isinstance(outcome, Agreed) and outcome.moved

    def _only_stored(self, case: InputCase) -> bool:
        """Whether the constructor keeps the option under its own name, and derives nothing from it."""
        assert case.under_test
        name, value = case.under_test
        one, other = (
            self.runner.run(case.but(options={**case.options, **x}, steps=1)) for x in ({}, {name: value})
        )
        if not (isinstance(one, Completed) and isinstance(other, Completed)):
            return False

        def held(ran: Completed) -> dict[str, str]:
            groups = getattr(ran.optimizer, "param_groups", [{}])
            values = {**vars(ran.optimizer), **groups[0]}
            skipped = ("defaults", "param_groups", "state", "params")
            return {key: repr(x) for key, x in values.items() if key not in skipped and not callable(x)}

        before, after = held(one), held(other)
        return {key for key in before.keys() | after.keys() if before.get(key) != after.get(key)} == {name}


def _names_used(cls: type) -> set[str]:
    """The names and strings in the class's methods and its modules' functions, constructors aside."""
    owners = [owner for owner in cls.__mro__ if owner is not object]
    members = [x for owner in owners for name, x in vars(owner).items() if name not in _CONSTRUCTORS]
    members += [
        x for owner in owners for x in getattr(sys.modules.get(owner.__module__), "__dict__", {}).values()
    ]
    names: set[str] = set()

    def collect(value: object) -> None:
        if isinstance(value, CodeType):
            names.update(value.co_names, value.co_varnames)
            collect(value.co_consts)
        elif isinstance(value, tuple | frozenset):
            for item in value:
                collect(item)
        elif isinstance(value, str):
            names.add(value)

    for member in members:
        function = getattr(member, "fget", None) if isinstance(member, property) else member
        if inspect.isfunction(function) or isinstance(function, staticmethod | classmethod):
            collect(getattr(inspect.unwrap(function), "__code__", None))  # type: ignore[arg-type]
    return names
