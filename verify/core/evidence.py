"""Holds values against their bounds, and counts how much a check has really tested."""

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
    """Values that were held against a finite bound."""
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

    def judge(
        self,
        seen: Mapping[str, Array],
        expected: Mapping[str, Bounded],
        locate: Callable[[int], str],
        witness: str,
        *,
        record: bool = True,
    ) -> None:
        """Raise a Violation unless `seen` has the expected keys, each within the limit."""
        if seen.keys() != expected.keys():
            raise Violation(f"the step left {sorted(seen)}, where {witness} has {sorted(expected)}")
        for key, right in expected.items():
            self.hold(
                seen[key], right, lambda at, key=key: f"{key!r} of {locate(at)}", witness, record=record
            )

    def hold(
        self, seen: Array, right: Bounded, locate: Callable[..., str], witness: str, *, record: bool = True
    ) -> None:
        """Raise a Violation unless each of a vector's values is within the limit."""
        shares = bounds.share(seen, right)
        judged = int(np.count_nonzero(~np.isnan(shares)))
        self.judged += judged
        self.unjudged += shares.size - judged
        if not judged:
            return
        at = int(np.nanargmax(shares))
        if record or shares[at] > bounds.LIMIT:
            self.worst_share = max(self.worst_share or 0.0, float(shares[at]))
        if shares[at] > bounds.LIMIT:
            got, want = float(seen[at]), float(right.value[at])
            raise Violation(
                f"{locate(at)} is {got!r}, where {witness} has {want!r}: "
                f"the error is {abs(got - want):.3g} and its bound {right.error[at]:.3g}"
            )


def flat(tensor: Tensor) -> Array:
    """A copy of the exact values in logical order, with a complex number as two reals."""
    tensor = tensor.detach().resolve_conj()
    reals = torch.view_as_real(tensor) if tensor.is_complex() else tensor
    return reals.to("cpu", torch.float64, copy=True).numpy().reshape(-1)


def real_name(dtype: torch.dtype) -> str:
    return str(dtype.to_real()).removeprefix("torch.")
