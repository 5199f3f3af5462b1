"""How far rounding can move a loss curve, measured on the reference itself.

Training magnifies small differences by an amount that no formula gives. So the reference is run twice more,
with every step a little longer or shorter, rounded otherwise, and in one with underflow. Their gaps set the
limit.
"""

from dataclasses import dataclass

import numpy as np

from truestep.bench.converge.runs import TURN, Run, train
from truestep.bench.optim.contenders import Build
from truestep.verify import bounds
from truestep.verify.bounds import Array

STRETCH = 2.0**-13
"""More than a correct step is off by when it works 1 - 0.999 out in float32, which is 2**-14 of it."""
_MARGIN = 4
_LOSS_ROUNDINGS = 8
_LEAST_FALL = 0.02
"""Of the first loss. A run that has learnt less says little about its optimizer."""
_MOST_NOISE = 0.01
"""Of the fall. Runs that are further apart have lost each other, and two of them bound no third."""


@dataclass(frozen=True)
class Yardstick:
    losses: Array
    allowed: Array
    """How far from `losses` another run may be, at each step. It is infinite once chaos has taken over."""
    fall: float
    """Of the held-out loss at its lowest, as a share of its first value."""
    error: str | None

    @classmethod
    @np.errstate(invalid="ignore")
    def measure(cls, build: Build, steps: int, device: str, seed: int) -> "Yardstick":
        train([plain := Run(build, device, seed)], steps, seed)
        losses, fall = np.array(plain.losses), _fall(plain.held_out_losses)
        if plain.error or not fall >= _LEAST_FALL:
            return cls(losses, np.full_like(losses, np.inf), fall, plain.error)
        train(twins := [Run(build, device, seed, stretch) for stretch in (STRETCH, -STRETCH)], steps, seed)
        if error := twins[0].error or twins[1].error:
            return cls(losses, np.full_like(losses, np.inf), fall, error)
        gaps = np.abs(np.array([twin.losses for twin in twins]) - losses).max(axis=0)
        allowed = _MARGIN * np.maximum.accumulate(gaps) + _LOSS_ROUNDINGS * bounds.spacing(losses, "float32")
        allowed[~(allowed <= _MOST_NOISE * fall * losses[0])] = np.inf
        return cls(losses, allowed, fall, None)

    def flaw(self) -> str | None:
        """Why it cannot judge other runs, if it cannot."""
        if self.error:
            return self.error
        if not np.isfinite(self.fall + self.losses.sum()):
            return "its loss does not stay finite"
        if self.fall < _LEAST_FALL:
            return f"its held-out loss {'rises' if self.fall < 0 else 'falls only'} by {abs(self.fall):.1%}"
        if np.isfinite(self.allowed).sum() < TURN:
            return f"rounding or its own random draws move its loss too far within {TURN} steps"
        return None

    def parting(self, losses: list[float]) -> int | None:
        """The first step at which these are further away than is allowed."""
        inside = np.abs(np.array(losses) - self.losses[: len(losses)]) <= self.allowed[: len(losses)]
        inside &= np.isfinite(losses)
        return None if inside.all() else int(inside.argmin())


def _fall(losses: list[float]) -> float:
    return float(1 - np.min(losses[1:] or losses) / losses[0])
