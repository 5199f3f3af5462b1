"""Compares values with their bounds, and counts how much a check has really tested."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from truestep.verify import bounds
from truestep.verify.bounds import Array, Bounded
from truestep.verify.core.errors import Violation
from truestep.verify.core.results import Tally


@dataclass
class Evidence:
    examples: int = 0
    discarded: int = 0
    """Examples that `assume` rejected."""
    moved: int = 0
    """Examples in which a parameter changed."""
    judged: int = 0
    """Values that were compared with a finite bound."""
    unjudged: int = 0
    """Values of which the oracle can say nothing, such as those that overflow."""
    worst_share: float | None = None
    """The largest error, as a share of its bound."""

    def gap(self) -> str | None:
        """Why this is too little for a pass, if it is."""
        if gap := Tally(self.examples, self.discarded, self.moved).gap():
            return gap
        if self.judged <= self.unjudged:
            return f"only {self.judged} of {self.judged + self.unjudged} values could be judged"
        return None

    def tally(self, *, found_fault: bool = False) -> Tally:
        """A check stops at its first fault, and has then tested enough."""
        if found_fault:
            return Tally(self.examples, self.discarded, self.moved + 1, required=True)
        return Tally(self.examples, self.discarded, self.moved, shortfall=self.gap(), required=True)

    def judge(
        self,
        actual: Mapping[str, Array],
        expected: Mapping[str, Bounded],
        locate: Callable[[int], str],
        reference: str,
        *,
        record: bool = True,
    ) -> None:
        """Raise a Violation unless `actual` has the expected keys, each within the limit."""
        if actual.keys() != expected.keys():
            wanted, found = str(sorted(expected)), str(sorted(actual))
            raise Violation(f"the step left {found}, where {reference} has {wanted}", wanted, found)
        for key, values in expected.items():
            self.compare(
                actual[key], values, lambda at, key=key: f"{key!r} of {locate(at)}", reference, record=record
            )

    def compare(
        self,
        actual: Array,
        expected: Bounded,
        locate: Callable[..., str],
        reference: str,
        *,
        record: bool = True,
    ) -> None:
        """Raise a Violation unless each of a vector's values is within the limit."""
        shares = bounds.share(actual, expected)
        judged = int(np.count_nonzero(~np.isnan(shares)))
        self.judged += judged
        self.unjudged += shares.size - judged
        if not judged:
            return
        worst = float(np.fmax.reduce(shares))
        if record or worst > bounds.LIMIT:
            self.worst_share = max(self.worst_share or 0.0, worst)
        if worst > bounds.LIMIT:
            at = int(np.nanargmax(shares))
            found, wanted, bound = float(actual[at]), float(expected.value[at]), expected.error[at]
            shown, should = _told_apart(found, wanted)
            raise Violation(
                f"{locate(at)} is {shown}, where {reference} has {should}: "
                f"the error is {abs(found - wanted):.3g} and its bound {bound:.3g}",
                f"{should}, give or take {bound:.3g} of rounding",
                f"{locate(at)} is {shown}",
            )


def _told_apart(a: float, b: float) -> tuple[str, str]:
    """Two numbers, with a few more digits than it takes to see that they differ."""
    digits = next((n for n in range(2, 15) if f"{a:.{n}g}" != f"{b:.{n}g}"), 15) + 2
    return f"{a:.{digits}g}", f"{b:.{digits}g}"


def flat(tensor: Tensor) -> Array:
    """A copy of the exact values in logical order, with a complex number as two reals."""
    tensor = tensor.detach().resolve_conj()
    reals = torch.view_as_real(tensor) if tensor.is_complex() else tensor
    return reals.to("cpu", torch.float64, copy=True).numpy().reshape(-1)


def real_name(dtype: torch.dtype) -> str:
    return str(dtype.to_real()).removeprefix("torch.")
