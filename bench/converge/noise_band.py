"""How far rounding can move a loss curve, measured on the reference itself.

Training magnifies small differences by an amount that no formula gives. So the reference is run twice more,
with every step a little longer or shorter, rounded differently, and in one run with underflow. The gaps
between those runs and the plain one set the limit. For a storage format, those two runs also round as
coarsely as it may.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from truestep.bench.converge.formats import Formats
from truestep.bench.converge.runs import TURN, Held, Trainer, train
from truestep.verify import bounds
from truestep.verify.bounds import Array
from truestep.verify.core.build import Build

STRETCH = 2.0**-13
"""More than a correct step is off by when it works 1 - 0.999 out in float32, which is 2**-14 of it."""
_MARGIN = 4
_LOSS_ROUNDINGS = 8
_LEAST_DECREASE = 0.02
"""As a fraction of the first loss. A run that has learnt less says little about its optimizer."""
_MOST_NOISE = 0.01
"""The largest noise, as a fraction of the decrease in loss. Beyond it the runs are chaotic, and the gap
between two of them says nothing about a third."""
_MOST_FORMAT_NOISE = 0.25
"""The same with a storage format, whose noise is large from the start and is no sign of chaos."""


@dataclass(frozen=True)
class NoiseBand:
    losses: Array
    allowed: Array
    """How far from `losses` another run may be, at each step. It is infinite once chaos has taken over."""
    decrease: float
    """How far the held-out loss fell at its lowest, as a fraction of its first value."""
    error: str | None

    @classmethod
    @np.errstate(invalid="ignore")
    def measure(
        cls, build: Build, steps: int, device: str, seed: int, formats: Formats | None = None
    ) -> "NoiseBand":
        train([plain := Trainer(build, device, seed, formats=formats)], steps, seed)
        losses, decrease = np.array(plain.losses), _decrease(plain.held_out_losses)
        if plain.error or not decrease >= _LEAST_DECREASE:
            return cls(losses, np.full_like(losses, np.inf), decrease, plain.error)
        held: Held = "with their noise" if formats else "in float32"
        disturbed = [Trainer(build, device, seed, stretch, formats, held) for stretch in (STRETCH, -STRETCH)]
        train(disturbed, steps, seed)
        if error := disturbed[0].error or disturbed[1].error:
            return cls(losses, np.full_like(losses, np.inf), decrease, error)
        allowed = allowed_gaps(losses, [run.losses for run in disturbed])
        if formats:  # A few draws of random noise can all be small, so each step looks a turn ahead.
            allowed = allowed[np.minimum(np.arange(steps) + TURN, steps - 1)]
        most = _MOST_FORMAT_NOISE if formats else _MOST_NOISE
        allowed[~(allowed <= most * decrease * losses[0])] = np.inf
        return cls(losses, allowed, decrease, None)

    def defect(self) -> str | None:
        """Why it cannot judge other runs, if it cannot."""
        if self.error:
            return self.error
        if not np.isfinite(self.decrease + self.losses.sum()):
            return "its loss does not stay finite"
        if self.decrease < _LEAST_DECREASE:
            change = "rises" if self.decrease < 0 else "falls only"
            return f"its held-out loss {change} by {abs(self.decrease):.1%}"
        if np.isfinite(self.allowed).sum() < TURN:
            return f"rounding or its own random draws move its loss too far within {TURN} steps"
        return None

    def diverges_at(self, losses: list[float]) -> int | None:
        """The first step at which these are further away than is allowed."""
        inside = np.abs(np.array(losses) - self.losses[: len(losses)]) <= self.allowed[: len(losses)]
        inside &= np.isfinite(losses)
        return None if inside.all() else int(inside.argmin())


def allowed_gaps(losses: Array, disturbed: Sequence[Sequence[float] | Array]) -> Array:
    """How far from `losses` a correct run may be at each step, given the losses of disturbed runs."""
    gaps = np.abs(np.array(disturbed) - losses).max(axis=0)
    largest_so_far: Array = np.maximum.accumulate(gaps)
    return _MARGIN * largest_so_far + _LOSS_ROUNDINGS * bounds.spacing(losses, "float32")


def _decrease(losses: list[float]) -> float:
    return float(1 - np.min(losses[1:] or losses) / losses[0])
