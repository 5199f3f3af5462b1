"""Every option must change something, somewhere."""

import re
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from types import CodeType, FrameType

from truestep.verify.blackbox.case import InputCase
from truestep.verify.blackbox.cases import CONVOLUTION, CaseSource
from truestep.verify.blackbox.contents import Place, contents, first_group
from truestep.verify.blackbox.execution import Completed
from truestep.verify.blackbox.experiments import Agreed, Differed
from truestep.verify.blackbox.program import Experiment
from truestep.verify.blackbox.relations.base import Explanation, Relation
from truestep.verify.blackbox.relations.mistakes import InTheRule
from truestep.verify.blackbox.source_code import (
    CONSTRUCTORS,
    constructor_arguments,
    may_act_in_constructor,
    mentioned_anywhere,
)
from truestep.verify.core.literals import keywords, literal
from truestep.verify.core.request import Request
from truestep.verify.core.signature import CONVENTIONAL

_BLACKBOX = Path(__file__).parent.parent
_VERIFIER = (_BLACKBOX, _BLACKBOX / "reach", _BLACKBOX.with_name("core"))
_NEEDS = {"dampening": "momentum", "nesterov": "momentum"}
"""Options that do nothing while another is zero."""
_ROUNDING = re.compile(r"stochastic_round|kahan")
"""Switches that must show in bfloat16."""
_TINY = 1e-7
"""A smaller number may vanish in float32 beside gradients near 1."""
_SMALLEST_GRADIENT = 1e-35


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
        explained = InTheRule(self.source, self.request).idle_options()
        for name in (x for x, settings in self.source.settings.items() if settings and x not in explained):
            tried = (case for case in self._contexts(name) if self._acts(case))
            if (case := next(tried, None)) is None:
                self._without_effect.add(name)
                case = self._reproducing_case(name)
            if self.source.accepts(case.options):  # Or else the option is what makes the others valid.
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
            base.but(steady=True, steps=20),
            odd.zero_gradients,
            odd.zero_parameters,
            odd.some_zeros,
            *self._tiny_inputs(name),
        ]
        # A switch may need two other options, such as a decay and its decoupling.
        option_combinations = [
            *source.option_combinations,
            *({**x, "weight_decay": 0.1} for x in others if "weight_decay" in source.known),
            {
                key: x.values[0]
                for key, x in source.known.items()
                if x.default == 0 and x.default is not False
            },
        ]
        for setting in source.settings[name]:
            tried = [(base, x) for x in ({}, *option_combinations, *others)] + [
                (x, y) for x in tensors for y in source.few_options
            ]
            for case, options in tried:
                yield case.but(options={**options, **setting}, under_test=(name, setting[name])).without(name)
        if name == "lr" and isinstance(own := self.runner.signature.defaults.get(name), float):
            yield base.but(under_test=(name, own / 2))  # It may cap the larger rates that are tried.
        for region in source.regions:  # Such as the size from which state is kept in blocks.
            if region.runner.driver == self.runner.driver and name not in region.base.region_options:
                setting = source.settings[name][0]
                yield region.base.but(options=setting, under_test=(name, setting[name]), steps=2).without(
                    name
                )
        for case in source.cross(source.few_options, [base, half]):
            setting = source.settings[name][0]
            yield case.but(options={**case.options, **setting}, under_test=(name, setting[name])).without(
                name
            )

    def _tiny_inputs(self, name: str) -> list[InputCase]:
        """Gradients that are small enough for a tiny value to matter, as a floor of them or their squares."""
        value = self.source.settings[name][0][name]
        numbers = value if isinstance(value, tuple | list) else [value]
        tiny = [x for x in numbers if isinstance(x, float) and 0 < x < _TINY]
        sizes = [float(f"{size:.0e}") for x in tiny for size in (x**0.5, x)]
        return [self.base.but(grad_size=size) for size in sizes if size >= _SMALLEST_GRADIENT]

    def wrong(self, case: InputCase) -> str:
        return ": ".join(filter(None, [super().wrong(case), self._lost(case)]))

    def culprit(self, case: InputCase) -> str | None:
        return case.under_test and case.under_test[0]

    def _acts(self, case: InputCase) -> bool:
        outcome = self.runner.judge(self.with_and_without(case))
        return isinstance(outcome, Agreed) and outcome.moved

    def experiment(self, case: InputCase) -> Experiment | None:
        assert case.under_test
        name, experiment = case.under_test[0], self.with_and_without(case)
        if name not in self._without_effect:
            return experiment if self.runner.agrees(experiment) else None
        # Keep the input on which the fixed option would act, so that the reproducer can pass.
        return experiment if case.but(seed=0) == self._reproducing_case(name).but(seed=0) else None

    def _reproducing_case(self, name: str) -> InputCase:
        plain, enablers = next(self._contexts(name)), ("momentum", "weight_decay")
        if tiny := self._tiny_inputs(name):
            plain = plain.but(grad_size=tiny[0].grad_size)
        if _ROUNDING.search(name):
            return plain.but(dtypes=("bfloat16",), shapes=self.source.half("bfloat16").shapes)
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

        def from_the_first_step(frame: FrameType, event: str, argument: object) -> None:
            code = frame.f_code
            is_ours = code.co_filename.startswith("<") or Path(code.co_filename).parent in _VERIFIER
            if (called or code.co_name == "step") and not is_ours:
                called.add(code)

        before = sys.getprofile()
        sys.setprofile(from_the_first_step)
        try:
            ran = self.runner.run_afresh(case, self.runner.plain(case, before=remove))
        finally:
            sys.setprofile(before)
        stepping = [code for code in called if code.co_name not in CONSTRUCTORS]
        return isinstance(ran, Completed) and any(name in code.co_consts for code in stepping)

    def explain(self, case: InputCase, difference: Differed) -> Explanation | None:
        assert case.under_test
        name = case.under_test[0]
        if name == "lr" and self.runner.signature.defaults.get(name, 0) is None:
            return Explanation("trait", "it needs no lr, and ignores one that is given", general=False)
        if self._acts_on_gradients(case):
            summary = f"the option {name} has an effect only if .grad is not zeroed between steps"
            return Explanation("trait", summary, general=False)
        if self._lost(case):
            return None
        needed = _NEEDS.get(name)
        is_off = needed and needed not in self.source.known and self.runner.settings(case).get(needed) == 0
        has_one_meaning = name in CONVENTIONAL or _ROUNDING.search(name)
        if has_one_meaning and not (is_off or self._is_read_in_another_branch(case)):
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
        usual = self.with_and_without(case)
        assert usual.expected
        kept = usual.but(actual=usual.actual.but(assign=adding), expected=usual.expected.but(assign=adding))
        # The same sums in tensors that the step cannot have changed.
        summed = "for p, *earlier in zip(params, *gradients[: step + 1]):\n    p.grad = sum(earlier)"
        fresh = usual.but(actual=usual.actual.but(assign=summed), expected=usual.expected.but(assign=summed))
        outcome = self.runner.judge(kept)
        return isinstance(outcome, Agreed) and outcome.moved and self.runner.differs(fresh)

    def _lost(self, case: InputCase) -> str | None:
        """How the constructor loses the option, if nothing that a step could read depends on it."""
        assert case.under_test
        name, value = case.under_test
        changed: set[Place] = set()
        for options in (case.options, *self.source.option_combinations):
            without = case.but(options=options, steps=1).without(name)
            one, other = map(
                self.runner.run, (without, without.but(options={**without.options, name: value}))
            )
            if isinstance(one, Completed) and isinstance(other, Completed):
                before, after = contents(one.optimizer), contents(other.optimizer)
                changed |= {x for x in before.keys() | after.keys() if before.get(x) != after.get(x)}
            elif options is case.options:
                return None
        cls = type(self.optimizer)
        if not changed:
            return None if may_act_in_constructor(cls, name) else "the constructor accepts it and drops it"
        mentioned = mentioned_anywhere(cls)

        def is_read(place: Place) -> bool:
            # A string that names a key of the group too is taken to stand for that key.
            is_shadowed = not place.in_group and Place(place.name, True) in before
            return place.name in (mentioned.attributes if is_shadowed else mentioned)

        if any(map(is_read, changed)):
            return None
        place = min(changed)
        where = f"group[{place.name!r}]" if place.in_group else f"self.{place.name}"
        return f"it is stored as {where}, which no step reads"


class Misplaced(Relation):
    """An option that is passed on in another's position does have an effect, but it is the other's."""

    name = "options"
    thins = False
    in_regions = False
    merges_options = True

    def inapplicable(self) -> str | None:
        return None if any(self.source.settings.values()) else "it has no options"

    def cases(self) -> Iterable[InputCase]:
        for name, settings in self.source.settings.items():
            for setting in settings[:1]:
                yield self.base.but(options=setting, under_test=(name, setting[name]), steps=1).without(name)

    def wrong(self, case: InputCase) -> str:
        assert case.under_test
        return f"the option {keywords(dict([case.under_test]))} is stored as {self._stored_as(case)}"

    def experiment(self, case: InputCase) -> Experiment | None:
        assert case.under_test
        name, value = case.under_test
        if (other := self._stored_as(case)) is None:
            return None
        key = f"the number of groups in which {other} has the value of {name}"
        count = f"sum(group.get({other!r}) == {literal(value)} for group in optimizer.param_groups)"
        run = self.given(case, name, value, before=f"return {{{key!r}: torch.tensor({count})}}")
        return Experiment(case, run)

    def _stored_as(self, case: InputCase) -> str | None:
        """The other argument whose key in the group gets the value, while the option's own key does not."""
        assert case.under_test
        name, value = case.under_test
        built = []
        for options in (case.options, {**case.options, name: value}):
            run = self.runner.plain(case.but(options=options), before="return results(optimizer, params)")
            if not isinstance(ran := self.runner.run(case, run), Completed):
                return None
            built.append({key: repr(x) for key, x in first_group(ran.optimizer).items() if key != "params"})
        before, after = built
        if name not in before or before[name] != after.get(name):
            return None
        arguments = constructor_arguments(type(self.optimizer))
        return next((x for x in arguments if after.get(x) == repr(value) != before.get(x)), None)
