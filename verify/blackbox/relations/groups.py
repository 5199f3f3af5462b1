"""Options that come through a parameter group, and not through the constructor."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch

from truestep.verify.blackbox import program
from truestep.verify.blackbox.case import InputCase
from truestep.verify.blackbox.cases import Options
from truestep.verify.blackbox.execution import Completed
from truestep.verify.blackbox.experiments import PARAMETERS, Differed
from truestep.verify.blackbox.program import Experiment, TrainingRun
from truestep.verify.blackbox.relations.base import Explanation, Relation
from truestep.verify.blackbox.relations.independence import Alone
from truestep.verify.core.build import group
from truestep.verify.core.literals import literal
from truestep.verify.core.signature import CONVENTIONAL

_TWO_GROUPS = '[{"params": params[:1]}, {"params": params[1:]}]'


class _OfGroups(Relation):
    name = "groups"
    needs_groups = True

    def group_options(self) -> Iterator[tuple[str, Any]]:
        """The options that the constructor hands to the groups as they are, each with a value."""
        usual = self.defaults({}) or {}
        for name, settings in self.source.settings.items():
            if settings and (given := self.defaults(settings[0])):
                changed = {key for key in given if given[key] != usual.get(key)}
                if name in changed <= settings[0].keys() and given[name] == repr(settings[0][name]):
                    yield name, settings[0][name]

    def defaults(self, options: Options) -> dict[str, str] | None:
        """What the constructor makes of the options, as text. None if they do not run."""
        ran = self.runner.run(self.base.but(options=options))
        if not isinstance(ran, Completed):
            return None
        return {key: repr(value) for key, value in getattr(ran.optimizer, "defaults", {}).items()}

    def beside(self, name: str) -> Iterator[dict[str, Any]]:
        """Other options, few and then many, since one may need another to have an effect."""
        for options in (self.source.settings[name][0], self.source.option_combinations[0]):
            yield {other: value for other, value in options.items() if other != name}

    def independent(self, case: InputCase) -> bool:
        alone, tested = Alone(self.source, self.request), dict(filter(None, [case.under_test]))
        both = {**case.options, **tested}
        return not (any(map(alone.pools, ({}, case.options, both))) or alone.pools_faintly(both))


class Split(_OfGroups):
    fault = "parameters step differently in separate groups than in one group"
    feature = "two-groups"
    doing = "a step with two groups"

    def applies(self, case: InputCase) -> bool:
        return self.independent(case)

    def cases(self) -> Iterable[InputCase]:
        absent = self.source.missing_gradients
        return self.source.cross(self.source.few_options[:2], [self.base, absent.first_late, absent.skipping])

    def experiment(self, case: InputCase) -> Experiment | None:
        if len(case.shapes) < 2:
            return None
        actual = self.runner.plain(
            case, "with a group for each parameter", groups='[{"params": [p]} for p in params]'
        )
        return Experiment(case, actual, self.runner.plain(case, "with one group"), PARAMETERS)

    def explain(self, case: InputCase, difference: Differed) -> Explanation | None:
        alone = Alone(self.source, self.request)
        if self.runner.differs(alone.experiment(case)):
            return alone.explain(case, difference)
        return self.unless_random(case)


class OwnOption(_OfGroups):
    fault = "a group with {option} steps differently than if the constructor were given that option"
    feature = "group-option"
    doing = "a step with an option set on a group"
    merges_options = True

    def cases(self) -> Iterable[InputCase]:
        for option in self.group_options():
            yield from self.source.cross(self.beside(option[0]), [self.base.but(under_test=option, steps=4)])
            name, value = option
            if value and any(
                x is not None and x == 0
                for x in (self.source.known[name].default, *self.source.known[name].values)
            ):
                off = self.base.but(under_test=(name, type(value)(0)), steps=4)  # Switched off for one group.
                yield from self.source.cross([self.source.settings[name][0]], [off])

    def experiment(self, case: InputCase) -> Experiment | None:
        assert case.under_test
        name, value = case.under_test
        last = len(case.shapes) - 1
        own = group(f"params[{last}:]", {name: value})
        everywhere = self.runner.plain(
            case.but(options={**case.options, name: value}), "with the option given to the constructor"
        )
        groups = f'[{{"params": params[:{last}]}}, {own}]' if last else f"[{own}]"
        actual = self.runner.plain(case, "with the option given to the last group only", groups=groups)
        expected = everywhere.but(
            groups=f'[{{"params": params[:{last}]}}, {{"params": params[{last}:]}}]' if last else "params"
        )
        return Experiment(case, actual, expected, f"^parameter {last}$")

    def applies(self, case: InputCase) -> bool:
        return self.independent(case)

    def explain(self, case: InputCase, difference: Differed) -> Explanation | None:
        """With a switch such as corrected decay, a class may scale by the constructor's lr on purpose."""
        assert case.under_test
        name, value = case.under_test
        if (handed := self.defaults({**case.options, name: value})) and handed.get(name) != repr(value):
            summary = f"another option overrides {name} in the constructor, so a group's own is not compared"
            return Explanation("untested", summary, general=False)
        conventional = case.but(options={key: x for key, x in case.options.items() if key in CONVENTIONAL})
        conventional = conventional.but(region_options={})
        given = self.experiment(case)
        if given and name == "lr" and self.runner.agrees(self.experiment(conventional)):
            unset = given.but(expected=self.runner.plain(case))
            if self.runner.differs(unset):
                return Explanation("trait", "the constructor's lr still affects a group that has its own")
        return None


class OnlyGroup(OwnOption):
    """Where parameters depend on each other, two groups can differ with no fault. So one group is tried."""

    def cases(self) -> Iterable[InputCase]:
        return (case.but(shapes=case.shapes[:1]) for case in super().cases())

    def experiment(self, case: InputCase) -> Experiment | None:
        with_two_groups = super().experiment(case.but(shapes=self.base.shapes))
        if self.runner.agrees(with_two_groups) or self.independent(case):
            return None
        return super().experiment(case)

    def applies(self, case: InputCase) -> bool:
        return True

    def explain(self, case: InputCase, difference: Differed) -> Explanation | None:
        return Explanation(
            "trait", "an option that applies to all parameters together is not read from the group", False
        )


class FirstGroup(_OfGroups):
    fault = "the first group's {option} changes the step of the second group"
    sparing = True
    feature = "group-option"
    doing = "a step with an option set on the first group"
    merges_options = True

    def cases(self) -> Iterable[InputCase]:
        in_two = self.runner.plain(self.base, groups=_TWO_GROUPS)
        if not isinstance(self.runner.run(self.base, in_two), Completed):
            return
        for option in self.group_options():
            beside = next(self.beside(option[0]))
            yield from self.source.cross([beside], [self.base.but(under_test=option, steps=2)])

    def experiment(self, case: InputCase) -> Experiment | None:
        assert case.under_test
        if len(case.shapes) < 2:
            return None
        groups = f'[{group("params[:1]", dict([case.under_test]))}, {{"params": params[1:]}}]'
        actual = self.runner.plain(case, "with the option given to the first group", groups=groups)
        expected = self.runner.plain(case, "with the option given to no group", groups=_TWO_GROUPS)
        return Experiment(case, actual, expected, "^parameter 1$")

    def applies(self, case: InputCase) -> bool:
        return self.independent(case)

    def explain(self, case: InputCase, difference: Differed) -> Explanation | None:
        return self.unless_random(case)


class Scheduled(_OfGroups):
    """The option starts at one value that is not zero and changes to another, as under a scheduler."""

    fault = "a group that starts with {option} ignores a change of that option between steps"
    feature = "group-option"
    doing = "a step after a change of the group's option"
    needs_groups = False  # It changes those that the subject has made.
    may_crash = True
    merges_options = True

    def cases(self) -> Iterable[InputCase]:
        for name, value in self.group_options():
            if name == "weight_decay":
                value = value or self.source.known[name].default
            if name in ("lr", "weight_decay", "betas", "momentum") and value:
                yield from self.source.cross([{}], [self.base.but(under_test=(name, value), at=2)])

    def runs(self, case: InputCase) -> tuple[TrainingRun, TrainingRun, TrainingRun]:
        """Without the change, with it, and with the new value from the start."""
        assert case.under_test
        name, value = case.under_test
        new = tuple(round(0.8 * x, 6) for x in value) if isinstance(value, tuple) else value / 2
        steady = self.runner.plain(case.but(options={name: value}), f"with {name} unchanged")
        change = f"set_lr(group, {new})" if name == "lr" else f'group["{name}"] = {literal(new)}'
        change = program.block(
            f"if step == {case.at}", program.block("for group in optimizer.param_groups", change)
        )
        changed = steady.but(about=f"with {name} changed after step {case.at}", before=change)
        return steady, changed, self.runner.plain(case.but(options={name: new}))

    def experiment(self, case: InputCase) -> Experiment | None:
        steady, changed, from_start = self.runs(case)
        if not 0 < case.at < case.steps - 1:
            return None
        if not self.runner.differs(Experiment(case, from_start, steady, PARAMETERS)):
            return None
        return Experiment(case, changed, steady, PARAMETERS, must_differ=True)

    def explain(self, case: InputCase, difference: Differed) -> Explanation | None:
        assert case.under_test
        name, value = case.under_test
        if not self.source.certain(case):  # Such as a length of training, after which its own schedule rests.
            return Explanation("untested", f"a change of {name} is ignored, but other values were guessed")
        if self.runner.driver.own_step == "pass":
            return Explanation("trait", "it steps in the backward pass, and does not read its groups there")
        ran = self.runner.run(case.but(steps=1, options={name: value}))
        state = (
            [x for key, x in ran.results.items() if program.is_state(key) and x.dim()]
            if isinstance(ran, Completed)
            else []
        )
        if name == "lr" and any(torch.allclose(x.float(), torch.full_like(x.float(), value)) for x in state):
            return Explanation(
                "trait", "its lr only sets each element's first step size, so a scheduler has no effect"
            )
        return None


class ScheduledOnBackends(Scheduled):
    fault = "after a group's {option} is changed, the step differs from that on the {backend} back end"

    def experiment(self, case: InputCase) -> Experiment | None:
        (steady, actual, _), (usual, expected, _) = self.runs(case), self.runs(case.but(backend=None))
        if not case.backend or not self.runner.agrees(Experiment(case, steady, usual, PARAMETERS)):
            return None
        actual = actual.but(about=f"on the {case.backend} back end")
        expected = expected.but(about=f"on the {self.runner.backend_name(None)} back end")
        return Experiment(case, actual, expected, PARAMETERS)

    def explain(self, case: InputCase, difference: Differed) -> Explanation | None:
        return self.unless_random(case)


class AddedLater(_OfGroups):
    fault = "a group from add_param_group steps differently from one that was there from the start"
    feature = "added-group"
    doing = "a step after add_param_group"

    def cases(self) -> Iterable[InputCase]:
        return self.source.cross(self.source.few_options, [self.base.but(at=at) for at in (0, 2)])

    def experiment(self, case: InputCase) -> Experiment | None:
        if len(case.shapes) < 2:
            return None
        add = self.runner.driver.add_group("params[1:]", self.runner.options(case))
        add = f"if step == {case.at}:\n    {add}"
        actual = self.runner.plain(
            case, "with the second group from add_param_group", groups="params[:1]", before=add
        )
        if not case.at:
            return Experiment(
                case,
                actual,
                self.runner.plain(case, "with both groups from the start", groups=_TWO_GROUPS),
                PARAMETERS,
            )
        wait = f"if step < {case.at}:\n    continue"
        expected = self.runner.plain(
            case, "in a separate optimizer that starts at the same step", groups="params[1:]", before=wait
        )
        return Experiment(case, actual, expected, "^parameter 1$")

    def applies(self, case: InputCase) -> bool:
        return not case.at or self.independent(case)

    def explain(self, case: InputCase, difference: Differed) -> Explanation | None:
        ran, added = self.runner.run(case), self.experiment(case)
        if case.at and added and isinstance(ran, Completed):
            late = f"if step < {case.at}:\n    params[1].grad = None\noptimizer.step()"
            waiting = added.but(expected=self.runner.plain(case, groups=_TWO_GROUPS, step=late))
            if self.runner.agrees(waiting) or not any(key.startswith("'step' of") for key in ran.results):
                return Explanation("trait", "it keeps one step count for all groups", general=False)
        return self.unless_random(case)
