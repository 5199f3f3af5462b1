"""Half precision."""

import math
from collections.abc import Iterable

import numpy as np
import torch

from truestep.verify.blackbox import program, storage
from truestep.verify.blackbox.case import HALF, InputCase
from truestep.verify.blackbox.cases import Options
from truestep.verify.blackbox.execution import Completed
from truestep.verify.blackbox.experiments import PARAMETERS, Agreed, Differed
from truestep.verify.blackbox.program import Experiment
from truestep.verify.blackbox.relations.aliasing import ChangedThroughUpdate
from truestep.verify.blackbox.relations.base import Explanation, Relation
from truestep.verify.core.evidence import flat


class FollowsFloat32(Relation):
    name = "half"
    fault = "the step is far from the same back end's step in float32"

    def cases(self) -> Iterable[InputCase]:
        source, float16 = self.source, self.source.half("float16")
        yield from source.cross(source.few_options, map(source.half, HALF))
        if storage.has_float32_state(self.runner.run(float16)):  # Their squares leave float16's range.
            yield from source.cross(source.few_options[:2], [float16.but(grad_size=x) for x in (1e3, 1e-4)])

    def experiment(self, case: InputCase) -> Experiment | None:
        if "half" not in case.features:
            return None
        expected = self.runner.plain(case, "with the same values in float32", convert="x.float()")
        return Experiment(case, self.runner.plain(case, "in half precision"), expected, PARAMETERS)

    def explain(self, case: InputCase, difference: Differed) -> Explanation | None:
        if math.isfinite(difference.actual) and self.runner.operation_log(case).decomposes:
            summary = "in half precision, its rotation into another basis magnifies rounding errors"
            return Explanation("trait", summary, general=False)
        if "float16" in case.used_dtypes and self.runner.agrees(
            self.experiment(case.but(dtypes=("bfloat16",)))
        ):
            if storage.has_float32_state(self.runner.run(case)):
                return self.unless_random(case)
            simplest = self.experiment(case.but(backend=None))
            if self.runner.differs(simplest) or not math.isfinite(difference.actual):
                return Explanation("trait", "some of its values overflow or underflow in float16")
        if difference.gap < difference.scale and self.runner.differs(
            self.experiment(case.but(backend=None, shapes=self.base.shapes))
        ):
            return Explanation(
                "trait", "in half precision, it loses over a quarter of the update to rounding", general=False
            )
        return self.unless_random(case)


class StateFollowsFloat32(Relation):
    """A cast to the same dtype copies nothing, so work on the update may then overwrite the state.

    What is lost shows when gradients differ in size. State that only half precision needs differs too, so it
    counts only if the update is far off as well.
    """

    name = "half"
    fault = "its state is far from that in float32, as if the update were computed in the state's own memory"
    feature = "overwritten-state"
    needs_gradients = True

    _FAR = 0.25

    def cases(self) -> Iterable[InputCase]:
        source, half = self.source, self.source.half("bfloat16")
        large, small = (half.but(steps=3, grad_size=size, shapes=half.shapes[1:]) for size in (1e3, 1e-2))
        yield from source.cross(source.few_options[:2], [large, small])
        yield from (large.but(options=x) for x in source.single_options[1:])

    def experiment(self, case: InputCase) -> Experiment | None:
        finish = """
found = results(optimizer, params)
state = {key: x for key, x in found.items() if key[0] == "'" and type(x) is torch.Tensor and x.dim()}
norms = {f"{key} (its norm)": x.double().norm() for key, x in state.items() if x.is_floating_point()}
return {**found, **norms}
"""
        if "half" not in case.features:
            return None
        actual = self.runner.plain(case, "in half precision", finish=finish)
        expected = actual.but(about="with the same values in float32", convert="x.float()")
        return Experiment(case, actual, expected, "its norm", tolerance=0.5)

    def applies(self, case: InputCase) -> bool:
        """Overwritten state can only spoil later steps. A first step that is off has another cause."""
        if not self.runner.differs(self.experiment(case)):
            return False
        in_float32 = ChangedThroughUpdate(self.source, self.request).experiment(case.but(dtypes=("float32",)))
        if self.runner.differs(in_float32):
            return False  # It is the float32 run that overwrites its state, which `memory` reports.
        return self._update_is_far(case) and not self._update_is_far(case.but(steps=1))

    def _update_is_far(self, case: InputCase) -> bool:
        experiment = self.experiment(case)
        assert experiment
        expected, actual = self.runner.outcomes(experiment)
        if not (isinstance(expected, Completed) and isinstance(actual, Completed)):
            return False
        right, seen = expected.values("parameter 0"), actual.values("parameter 0")
        update = np.linalg.norm(right - flat(self.runner.inputs(case)[0][0]))
        rounding = case.steps * torch.finfo(actual.params[0].dtype).eps * np.linalg.norm(right)
        return bool(np.linalg.norm(seen - right) > self._FAR * update + rounding)

    def explain(self, case: InputCase, difference: Differed) -> Explanation | None:
        return self.unless_random(case)


class LargeTensor(Relation):
    """A sum of squares over an ordinary layer's worth of ordinary values leaves float16's range."""

    name = "half"
    fault = "a large tensor's step is far from its step in float32, although a small tensor's is close"
    feature = "large-tensor"

    def cases(self) -> Iterable[InputCase]:
        case = self.base.but(dtypes=("float16",), shapes=((300, 260),), steps=1)
        return [] if self.source.heavy else self.source.cross([{}], [case])

    def _moves(self, case: InputCase) -> Experiment:
        finish = """
moves = (params[0].detach().float() - starts[0].float()).abs()
return {"the median size of the update": moves.flatten().sort().values[moves.numel() // 2]}  # NaN sorts last.
"""
        actual = self.runner.plain(case, "in float16", finish=finish)
        expected = actual.but(about="in float32", convert="x.float()")
        return Experiment(case, actual, expected, tolerance=0.5, absolute=0.01 * self.runner.driver.size)

    def experiment(self, case: InputCase) -> Experiment | None:
        small_is_right = "half" in case.features and self.runner.agrees(
            self._moves(case.but(shapes=((8, 8),)))
        )
        return self._moves(case) if small_is_right else None


class Unbiased(Relation):
    """Parameters and gradients come in all four combinations of sign. An error in the update then cancels,
    and what is left is the rounding of the parameter itself."""

    name = "half"
    fault = "parameters are rounded with a bias, as by truncation"
    feature = "rounding"

    _BIAS = 0.2
    """In ulps. Truncation has 0.5, and 4,096 unbiased roundings stay within 0.03."""

    def cases(self) -> Iterable[InputCase]:
        options = {"weight_decay": 0.0} if self.runner.signature.defaults.get("weight_decay") else {}
        for case in self.source.cross([options], map(self.source.half, HALF)):
            yield case.but(shapes=(self.source.sized(1024),), steps=1, size=1.0)

    def experiment(self, case: InputCase) -> Experiment | None:
        if (
            "half" not in case.features
            or case.shapes != (self.source.sized(1024),)
            or self.runner.driver.delay
        ):
            return None
        rows, *others = case.shapes[0]
        if not self.runner.affordable(case.but(shapes=((4 * rows, *others),))):
            return None
        first = """
x, g = 1.25 + starts[0].abs().frac() / 2, gradients[0][0]
starts, gradients = [torch.cat([x, x, -x, -x]).to(dtype)], [[torch.cat([g, -g, g, -g]).to(dtype)]]
params = [{parameter} for x in starts]
"""
        finish = f"""
moved = (params[0].detach().double() - starts[0].double()) / torch.finfo(torch.{case.dtypes[0]}).eps
outward = moved * starts[0].sign()
return {{
    "the mean update in ulps": moved.mean(),
    "the mean update away from zero in ulps": outward.mean(),
}}
"""
        gentle = {"lr": 0.01} if "lr" in self.source.known else {}
        run = self.runner.plain(case, options=self.runner.options(case) | gentle, finish=finish)
        first = first.format(parameter=program.parameter(run, "x.clone()"))
        expected = run.but(about="in float32", first=f"dtype = torch.float32{first}")
        actual = run.but(about="in half precision", first=f"dtype = torch.{case.dtypes[0]}{first}")
        ran = self.runner.run(case, expected)
        if not isinstance(ran, Completed) or any(not abs(x) < self._BIAS / 4 for x in ran.results.values()):
            return None  # It pulls parameters one way by design, and rounding that pull is no bias.
        farthest = self.runner.run(
            case, expected.but(finish='return {"": (params[0] - starts[0]).abs().max()}')
        )
        if not isinstance(farthest, Completed) or farthest.results[""] > 0.24:
            return None  # Some would leave [1, 2), where the spacing is even.
        ran = self.runner.run(case, actual)
        if isinstance(ran, Completed) and not all(x.isfinite() for x in ran.results.values()):
            return None
        return Experiment(case, actual, expected, tolerance=0, absolute=self._BIAS)


class SmallDecay(Relation):
    """Rounding to nearest loses any change under half an ulp. An optimizer that carries such updates
    over, by compensation or by chance, must carry its weight decay over too."""

    name = "half"
    fault = "weight decay is rounded away, although gradient updates of the same size are not"
    feature = "small-decay"
    averages = True

    _STEPS, _RATE = 48, 2**-11

    def cases(self) -> Iterable[InputCase]:
        if {"lr", "weight_decay"} <= self.source.known.keys() and not self.runner.driver.delay:
            options = [
                x for x in self.source.single_options if all(isinstance(value, bool) for value in x.values())
            ]
            case = self.base.but(dtypes=("bfloat16",), shapes=(self.source.sized(256),), steps=self._STEPS)
            yield from self.source.cross([x for x in options if self._only_affects_half(x)], [case])

    def _only_affects_half(self, options: Options) -> bool:
        """Whether the switch is one that only affects half precision, or there is none."""
        half = self.source.half("bfloat16")
        outcomes = [
            self.runner.judge(
                Experiment(x, self.runner.plain(x.but(options=options)), self.runner.plain(x), PARAMETERS, 0)
            )
            for x in (self.base, half)
        ]
        return not options or (isinstance(outcomes[0], Agreed) and isinstance(outcomes[1], Differed))

    def _shrinkage(self, case: InputCase, gradient: str, decay: float) -> Experiment:
        options = {**self.runner.options(case), "lr": self._RATE, "weight_decay": decay}
        finish = """
lost = starts[0].double().abs() - params[0].detach().double().abs()
return {"the mean decrease in the parameter's magnitude": lost.mean()}
"""
        first = f"gradients = [[{gradient}] for _ in gradients]"
        actual = self.runner.plain(case, "in bfloat16", options=options, first=first, finish=finish)
        return Experiment(case, actual, actual.but(about="in float32", convert="x.float()"), tolerance=0.7)

    def experiment(self, case: InputCase) -> Experiment | None:
        if (
            case.dtypes != ("bfloat16",)
            or case.steps < self._STEPS
            or case.shapes != (self.source.sized(256),)
        ):
            return None
        return self._shrinkage(case, "0 * starts[0]", 1.0)

    def explain(self, case: InputCase, difference: Differed) -> Explanation | None:
        by_gradient = self._shrinkage(case, "starts[0]", 0.0)
        ran = self.runner.run(case, by_gradient.expected)
        size = abs(float(next(iter(ran.results.values())))) if isinstance(ran, Completed) else 0.0
        if not (0.25 < size / difference.scale < 1.5 and self.runner.agrees(by_gradient)):
            return Explanation(
                "trait", "in bfloat16, small weight decay and other tiny updates are rounded away", False
            )
        return None
