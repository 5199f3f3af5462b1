"""Changes of the input that no rule has a reason to notice."""

import math
from collections.abc import Iterable

import torch

from truestep.verify.blackbox import storage
from truestep.verify.blackbox.case import InputCase, Shape
from truestep.verify.blackbox.execution import Completed
from truestep.verify.blackbox.experiments import PARAMETERS, Differed
from truestep.verify.blackbox.program import Experiment, TrainingRun
from truestep.verify.blackbox.relations.base import Explanation, Relation


class Mirrored(Relation):
    """A model works as well with the signs of some weights reversed. This finds a missing `abs`, a clamp on
    one side, and a constant where the parameter should stand."""

    name = "symmetry"
    fault = "the step is not mirrored when the parameters and their gradients change sign"
    feature = "negated"
    about_the_rule = True

    def cases(self) -> Iterable[InputCase]:
        yield from self.source.cross(self.source.few_options)
        yield from (self.base.but(options=x) for x in self.source.all_options)

    def experiment(self, case: InputCase) -> Experiment:
        finish = "return results(optimizer, [-p for p in params])"
        actual = self.runner.plain(case, "with every input negated, and negated back", convert="-x")
        return Experiment(case, actual.but(finish=finish), self.runner.plain(case), PARAMETERS)

    def explain(self, case: InputCase, difference: Differed) -> Explanation | None:
        if storage.state_bits(self.runner.run(case)):
            return Explanation("trait", "its quantised state has other steps below zero than above")
        if self.runner.operation_log(case).favours_a_sign:
            return Explanation("trait", "its rule treats positive and negative values differently")
        if not self.source.certain(case):  # Such as a value at which the momentum starts.
            return Explanation("trait", "its step is not mirrored when all inputs change sign")
        return self.unless_random(case)


class Permuted(Relation):
    """The order of a layer's units means nothing. This finds a `view` in place of a transpose, and a
    statistic that is broadcast along the wrong dimension, which two equal sides hide."""

    name = "symmetry"
    feature = "permuted"
    about_the_rule = True
    in_regions = False
    may_crash = True

    def wrong(self, case: InputCase) -> str:
        return f"the step depends on the order of a parameter's slices along dimension {case.at}"

    def cases(self) -> Iterable[InputCase]:
        for shape in ((4, 3), (3, 4), (3, 3), (3, 3, 3), (3, 3, 3, 3)):
            each = [self.base.but(shapes=(shape,), steps=3, at=dim, shape_matters=True) for dim in (0, 1)]
            yield from self.source.cross(self.source.few_options[:2], each)

    def experiment(self, case: InputCase) -> Experiment | None:
        if len(case.shapes[0]) < 2:
            return None
        finish = f"return results(optimizer, [p.roll(-1, {case.at}) for p in params])"
        actual = self.runner.plain(case, "with the slices moved on by one", convert=f"x.roll(1, {case.at})")
        return Experiment(case, actual.but(finish=finish), self.runner.plain(case), PARAMETERS)

    def explain(self, case: InputCase, difference: Differed) -> Explanation | None:
        if self.runner.operation_log(case).follows_an_order:
            return Explanation("trait", "its rule depends on the order of a parameter's rows or columns")
        if not self.source.certain(case) or storage.state_bits(self.runner.run(case)):
            return Explanation("trait", "it steps a parameter in blocks")
        return self.unless_random(case)


class KernelShape(Relation):
    """Muon and its relatives flatten a convolution's weight to a matrix. A scale that is then taken from the
    last two dimensions is that of the kernel, and not of the matrix."""

    name = "symmetry"
    fault = (
        "it steps a convolution's weight in the direction of the flattened matrix, but by a distance that "
        "depends on whether the kernel is tall or wide"
    )
    feature = "kernel-shape"
    in_regions = False
    may_crash = True

    _TALL: Shape = (6, 2, 4, 2)

    def cases(self) -> Iterable[InputCase]:
        return self.source.cross(self.source.few_options, [self.base.but(shapes=(self._TALL,), steps=1)])

    def _as(self, case: InputCase, about: str, shape: Shape) -> TrainingRun:
        finish = f"return results(optimizer, [p.view{self._TALL} for p in params])"
        return self.runner.plain(case, about, convert=f"x.view{shape}", finish=finish)

    def experiment(self, case: InputCase) -> Experiment | None:
        if case.shapes != (self._TALL,):
            return None
        wide = self._as(case, "with the same values in a kernel of 2 by 4", (6, 2, 2, 4))
        return Experiment(case, self.runner.plain(case, "with a kernel of 4 by 2"), wide, PARAMETERS)

    def applies(self, case: InputCase) -> bool:
        if (experiment := self.experiment(case)) is None:
            return False
        flattened = self._as(case, "flattened", (self._TALL[0], math.prod(self._TALL[1:])))
        ran = [self.runner.run(case, run) for run in (flattened, *experiment.runs)]
        start = self.runner.inputs(case)[0][0]
        updates = [(x.params[0].detach() - start).flatten() for x in ran if isinstance(x, Completed)]
        if len(updates) < 3 or not all(is_parallel(updates[0], x) for x in updates[1:]):
            return False
        return bool(updates[2].norm() > updates[1].norm())  # A rule for square kernels divides by one side.


def is_parallel(one: torch.Tensor, other: torch.Tensor) -> bool:
    """To within the rounding of bfloat16."""
    return bool(torch.cosine_similarity(one.double().flatten(), other.double().flatten(), 0, 1e-300) > 0.9995)
