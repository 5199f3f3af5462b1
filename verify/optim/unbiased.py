"""A statistical test of the formats that round stochastically. No bound on one step can see a bias.

Where the exact result lies a share p of the way between two neighbours, the one further from zero must be
taken with probability p. So each residual, 1 or 0 less p, has mean zero, and so has the product of two. If
that holds from one step to the next, an average cannot stall. Blocks have independent noise, but a block's
elements only pair by pair, so Bernstein's inequality is applied to the sums of blocks.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from truestep.verify import bounds
from truestep.verify.bounds import Array, Bounded, formats
from truestep.verify.core.errors import Violation
from truestep.verify.core.evidence import Evidence
from truestep.verify.optim.properties import Recording
from truestep.verify.optim.subject import Subject
from truestep.verify.oracle import SCALAR_STATE, storage
from truestep.verify.scenario import Scenario

_SURPRISE = math.log(2 / 1e-10)
"""Each sum may pass its limit with a probability of 1e-10."""
_SHARES = (0, 0.1, 0.3, 0.5, 0.7, 0.9, 1)
_KNOWN_TO = 1 / 256
"""An element counts if the oracle knows its p this well."""


class _Roundings(NamedTuple):
    """By step, block and place in the block. All are zero for an element that does not count."""

    signs: Array
    shares: Array
    residuals: Array
    doubts: Array

    @property
    def variances(self) -> Array:
        return self.shares * (1 - self.shares) + self.doubts


def rounds_fairly(subject: Subject, scenario: Scenario, evidence: Evidence) -> None:
    """Results fall on their two neighbours only, without bias, and independently of each other."""
    recording, steps = Recording(subject, scenario, checkpoints=False), defaultdict(list)
    for (change,) in recording.steps:
        for key, exact in change.unrounded(subject).items():
            form = (storage.of_param if key == "param" else storage.of_state)(change.dtype, change.options)
            if form.encoding in ("stochastic", "blocks") and key not in SCALAR_STATE:
                steps[key].append(_observed(key, change.after[key], exact, form, evidence))
    found = {key: _Roundings(*np.moveaxis(np.array(each), 1, 0)) for key, each in steps.items()}

    for key, x in found.items():
        for what, chosen in _groups(x):
            if not _plausible(x.residuals * chosen, x.variances * chosen, x.doubts * chosen):
                raise Violation(
                    f"the rounding of {key!r} is biased for {what}: "
                    f"{(x.residuals + x.shares)[chosen].mean():.1%} of {chosen.sum()} went away from zero, "
                    f"where {x.shares[chosen].mean():.1%} should"
                )
        for axis, what in enumerate(("steps", "blocks", "elements")):
            pairs = x.signs.shape[axis] // 2 * 2
            first, second = (_Roundings(*np.take(x, range(i, pairs, 2), axis + 1)) for i in (0, 1))
            if _related(first, second, in_one_block=what == "elements"):
                raise Violation(f"the rounding of {key!r} has related noise in neighbouring {what}")
    for (key, first), (other, second) in itertools.combinations(found.items(), 2):
        if _related(first, second, in_one_block=True):
            raise Violation(f"the roundings of {key!r} and {other!r} have related noise")
    evidence.moved += recording.moved


def _observed(key: str, seen: Array, exact: Bounded, form: storage.Format, evidence: Evidence) -> Array:
    size = np.abs(exact.value)
    if form.encoding == "blocks":
        below, gaps, errors = formats.codes_around(exact)
    else:
        gaps, errors = bounds.spacing(size, form.dtype), bounds.stored_as(exact, "float32").error
        below = np.floor(size / gaps) * gaps
    with np.errstate(all="ignore"):
        shares, ups = (size - below) / gaps, (seen * np.sign(exact.value) - below) / gaps
        doubts = bounds.LIMIT * errors / gaps
        known = doubts < _KNOWN_TO
        # A value that may be representable has no certain neighbours, and is left out of the statistics.
        between = known & (doubts < shares) & (doubts < 1 - shares)
        off = np.where(between, np.abs(np.abs(ups - 0.5) - 0.5), np.abs(ups - np.rint(shares)) - 1)
        if stray := np.count_nonzero(known & ~(off <= doubts)):
            raise Violation(f"{stray} of {known.sum()} elements of {key!r} are not next to the exact value")
    evidence.judged += int(known.sum())
    evidence.unjudged += int((~known).sum())
    rows = np.where(between, [np.sign(exact.value), shares, np.rint(ups) - shares, doubts], 0.0)
    return np.pad(rows, ((0, 0), (0, -size.size % formats.BLOCK))).reshape(len(rows), -1, formats.BLOCK)


def _groups(x: _Roundings) -> Iterator[tuple[str, NDArray[np.bool_]]]:
    """A bias in one of them could cancel that in another."""
    for kind, among in {"positive": x.signs > 0, "negative": x.signs < 0, "all": x.signs != 0}.items():
        yield f"{kind} values", among
        for low, high in itertools.pairwise(_SHARES):
            yield (
                f"{kind} values {low:.0%} to {high:.0%} of the way",
                among & (low <= x.shares) & (x.shares < high),
            )


def _related(a: _Roundings, b: _Roundings, *, in_one_block: bool) -> bool:
    """Products within one block are not even pairwise independent, so their deviations may add up."""
    variances = a.variances * b.variances * (a.signs.shape[-1] if in_one_block else 1)
    return not _plausible(a.residuals * b.residuals, variances, a.doubts + b.doubts)


def _plausible(terms: Array, variances: Array, doubts: Array) -> bool:
    """A term is at most 1, so a block's sum is at most the number of its terms."""
    reach = np.count_nonzero(terms, axis=-1).max(initial=0) * _SURPRISE / 3
    limit = reach + math.sqrt(reach**2 + 2 * _SURPRISE * variances.sum())
    return bool(abs(terms.sum()) <= limit + doubts.sum())
