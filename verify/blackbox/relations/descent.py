"""An optimizer must go downhill."""

import functools
import re
from collections.abc import Iterable

from truestep.verify.blackbox.case import InputCase
from truestep.verify.blackbox.execution import Completed
from truestep.verify.blackbox.experiments import Differed
from truestep.verify.blackbox.program import Experiment, TrainingRun, block
from truestep.verify.blackbox.relations.base import Explanation, Relation, counting

STEPS = 12
"""Enough for a momentum of the wrong sign to outweigh a right first step."""
SETTLING_STEPS = 400
DIVERGED = 1e4
"""A loss of so many times the first is a hundred times as far from the minimum."""
CURVATURE = 0.01
"""The minimum is then about a hundred away, so that few steps are large enough to pass it."""

_ASCENT = re.compile(r"maximi[sz]|minimi[sz]|ascen[dt]")
_GRADIENTS = """
# The gradient of a quadratic loss, whose slope at the start is `slopes`.
gradients[step] = [g + {curvature} * (p.detach() - x) for p, g, x in zip(params, slopes, starts)]
"""
_LOSSES = """
ends = [g.double() + {curvature} * (p.detach() - x).double() for p, g, x in zip({ends}, gradients[0], starts)]
return {{f"the loss of parameter {{i}}": g.square().sum() / (2 * {curvature}) for i, g in enumerate(ends)}}
"""
_ALONG = """
along.append([((p.detach() - x).double() * g).sum() for p, g, x in zip(params, slopes, starts)])
"""


class Descent(Relation):
    name = "descent"

    def wrong(self, case: InputCase) -> str:
        if self._maximizes(case):
            return "it goes downhill on a concave objective that it is to maximize, so the loss rises"
        return "it goes uphill: the loss of a convex problem rises"

    def cases(self) -> Iterable[InputCase]:
        return self.source.cross(self.source.all_options, [self.base.but(steps=STEPS)])

    def experiment(self, case: InputCase) -> Experiment | None:
        # An option of another name may reverse the direction on purpose.
        if case.missing or any(_ASCENT.search(x) for x in self.runner.options(case).keys() - {"maximize"}):
            return None
        at_start = _LOSSES.format(curvature=self._curvature, ends="starts")
        expected = TrainingRun("before the first step", {}, body=at_start, constant=True)
        return Experiment(case, self._run(case), expected, tolerance=0.0, at_most=True)

    @property
    def _sets_gradients(self) -> bool:
        return self.runner.driver.needs in ("gradients", "sparse")

    @property
    def _curvature(self) -> float:
        """A closure has a loss of its own."""
        return CURVATURE if self._sets_gradients else 1.0

    def _maximizes(self, case: InputCase) -> bool:
        return bool(self.runner.settings(case).get("maximize"))

    def _run(self, case: InputCase, sign: str = "") -> TrainingRun:
        losses = _LOSSES.format(curvature=self._curvature, ends="params")
        return self.runner.plain(
            case,
            "after the last step",
            negate=self._maximizes(case),
            first=f"slopes = [{sign}g for g in gradients[0]]\ngradients = [slopes] * len(gradients)",
            before=_GRADIENTS.format(curvature=CURVATURE) if self._sets_gradients else "",
            finish=f"results(optimizer, params)\ngradients[0] = slopes{losses}",
        )

    def applies(self, case: InputCase) -> bool:
        """The loss may also rise from steps that are too large, or from decay or noise, which take no notice
        of the gradient. So a parameter must end up the slope, and up the opposite slope if given that."""
        if self.experiment(case) is None:
            return False
        one, other = (self._climbing(case, sign) for sign in ("", "-"))
        return any(x and y for x, y in zip(one, other, strict=False))

    def _climbing(self, case: InputCase, sign: str) -> list[bool]:
        """For each parameter, whether it ends up the slope, and did not get there by swinging back."""
        run = self._run(case, sign)
        finish = 'return {"along": torch.tensor(along), "slopes": torch.tensor([g.norm() for g in slopes])}'
        ran = self.runner.run(case, run.but(first=f"{run.first}\nalong = []", after=_ALONG, finish=finish))
        if not isinstance(ran, Completed):
            return []
        along, to_minimum = ran.results["along"], ran.results["slopes"].double() ** 2 / self._curvature
        # Half the way is far enough for the steepest or the flattest elements to have passed their minimum.
        return [bool(x) for x in (along[-1] > 0) & (along.amin(0) > -to_minimum / 2)]

    def explain(self, case: InputCase, difference: Differed) -> Explanation | None:
        counts = (name for name, value in self.runner.options(case).items() if type(value) is int)
        if not self.source.certain(
            functools.reduce(InputCase.without, counts, case)
        ):  # No count turns it round.
            return Explanation("untested", "the loss rises, but the options' values were guessed")
        return None


class Settles(Descent):
    """A step that grows without bound starts downhill too."""

    feature = "diverges"
    doing = "a long run on a convex problem"
    tallied = False
    in_regions = False

    def wrong(self, case: InputCase) -> str:
        return "at its default learning rate, it diverges on a flat convex problem"

    def cases(self) -> Iterable[InputCase]:
        long = self.base.but(shapes=self.base.shapes[:1], steps=SETTLING_STEPS)
        return [] if self.source.heavy else [long]

    def _run(self, case: InputCase, sign: str = "") -> TrainingRun:
        run, lr = super()._run(case, sign), self.runner.signature.defaults.get("lr")
        if "lr" not in run.options or "lr" in self.request.fixed:
            return run
        lr = lr if isinstance(lr, float | int) else 1e-3
        return run.but(options={**run.options, "lr": min(lr, run.options["lr"])})

    def experiment(self, case: InputCase) -> Experiment | None:
        experiment = super().experiment(case)
        return experiment and experiment.but(tolerance=DIVERGED)

    def applies(self, case: InputCase) -> bool:
        return not Descent(self.source, self.request).applies(case.but(steps=STEPS))


class LeavesZero(Relation):
    """Biases start at zero, where a trust ratio is zero too."""

    name = "descent"
    fault = "a parameter never moves"
    tallied = False

    def cases(self) -> Iterable[InputCase]:
        return (self.base.but(size=0, options=x) for x in self.source.all_options)

    def _stuck(self, case: InputCase, first: str, stuck: str) -> Experiment:
        finish = counting("stuck parameters", f"int(sum({stuck}))")
        return Experiment(case, self.runner.plain(case, first=first, finish=finish))

    def experiment(self, case: InputCase) -> Experiment | None:
        if case.size or case.missing or case.steps < self.base.steps:
            return None
        return self._stuck(case, "", "~p.any() for p in params")

    def applies(self, case: InputCase) -> bool:
        """A rule that multiplies the weights cannot move a single zero either."""
        some_zeros = block("for p in params", "p.detach().view(-1)[0] = 0")
        return self.runner.agrees(
            self._stuck(case.but(size=1.0), some_zeros, "p.view(-1)[0] == 0 for p in params")
        )
