"""From the ratios of process pairs to an interval and a verdict.

The estimate is a trimmed mean of log ratios, with Tukey and McLaughlin's interval, so that one disturbed pair
neither turns a verdict nor prevents one. A case is judged only at set numbers of pairs and once at the end.
The run's error rate is shared equally among those looks and among the cases.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, TypeAlias

import numpy as np
from scipy.special import stdtrit

Verdict: TypeAlias = Literal["pass", "slower", "faster", "undecided"]

RUN_ERROR = 0.01
"""The most chance that any interval of a run lies wholly above its true ratio; and likewise below."""
LOOKS = (4, 6, 9, 13, 18, 25, 35, 50, 75, 120, 200)
LEAST_PAIRS = 3
USUAL_PAIRS = 9
"""With fewer, the interval is wide even if the pairs agree well."""
TRIM = 0.15
_ROOM = 1.25

# As fractions of the threshold:
SHOWN = 0.1
"""A slowdown is shown to be more than this. Two builds of one source can differ a little in every pair."""
ABOUT = 0.8
"""Its estimate is at least this, so that one well under the threshold is measured on until it passes."""
CLEAR = 0.9
"""A pass's estimate is under this, so that a slowdown of just the threshold never passes by a hair."""


@dataclass(frozen=True)
class Decision:
    verdict: Verdict
    ratio: float | None = None
    low: float | None = None
    high: float | None = None


def interval(logs: Sequence[float], error: float) -> tuple[float, float]:
    """The trimmed mean, and how far it may lie from the truth but for a chance of `error` on either side."""
    values, count = np.sort(logs), len(logs)
    cut = int(TRIM * count)
    kept = values[cut : count - cut]
    spread = np.clip(values, kept[0], kept[-1]).std(ddof=1) * math.sqrt(count * (count - 1))
    standard_error = spread / math.sqrt(count * len(kept) * (len(kept) - 1))
    return float(kept.mean()), float(-stdtrit(len(kept) - 1, error) * standard_error)


def look(logs: Sequence[float], threshold: float, cases: int) -> Decision:
    if len(logs) < LEAST_PAIRS:
        return Decision("undecided", math.exp(np.mean(logs)) if len(logs) else None)
    return _judged(*interval(logs, _error(cases)), threshold)


def _error(cases: int) -> float:
    return RUN_ERROR / cases / (len(LOOKS) + 1)


def _judged(centre: float, reach: float, threshold: float) -> Decision:
    ratio, low, high = (math.exp(min(max(x, -50), 50)) for x in (centre, centre - reach, centre + reach))
    verdict: Verdict = "undecided"
    if 1 / high > 1 + SHOWN * threshold and 1 / ratio >= 1 + ABOUT * threshold:
        verdict = "faster"
    elif high < 1 + threshold and ratio < 1 + CLEAR * threshold:
        verdict = "pass"
    elif low > 1 + SHOWN * threshold and ratio >= 1 + ABOUT * threshold:
        verdict = "slower"
    return Decision(verdict, ratio, low, high)


def settled(logs: Sequence[float], threshold: float, cases: int) -> Decision | None:
    """The verdict at the first look that gives one. A pass that looks like a gain waits for a few more."""
    for count in (x for x in LOOKS if x <= len(logs)):
        found = look(logs[:count], threshold, cases)
        promising = found.verdict == "pass" and (found.ratio or 1) < 1 / (1 + threshold) and count < LOOKS[3]
        if found.verdict != "undecided" and not promising:
            return found
    return None


def decide(logs: Sequence[float], threshold: float, cases: int) -> Decision:
    """The verdict when no more pairs will come."""
    return settled(logs, threshold, cases) or look(logs, threshold, cases)


def pairs_needed(logs: Sequence[float], threshold: float, cases: int) -> int | None:
    """How many would give a verdict if more were like these, with room for their being a little worse. None
    if even the last look would give none."""
    if len(logs) < LEAST_PAIRS:
        return LOOKS[3]
    for count in (x for x in LOOKS if x > len(logs)):
        centre, reach = _projected(logs, count, cases)
        if _judged(centre, reach, threshold).verdict != "undecided":
            return count
    return None


def threshold_within_reach(logs: Sequence[float], cases: int) -> float:
    """One that a case like this would pass, with twice as many pairs."""
    centre, reach = _projected(logs, max(2 * len(logs), LOOKS[4]), cases)
    return math.expm1(min(abs(centre) + reach, 10)) / CLEAR


def _projected(logs: Sequence[float], count: int, cases: int) -> tuple[float, float]:
    def quantile(pairs: int) -> float:
        return float(-stdtrit(pairs - 2 * int(TRIM * pairs) - 1, _error(cases)))

    centre, reach = interval(logs, _error(cases))
    return centre, _ROOM * reach * quantile(count) / quantile(len(logs)) * math.sqrt(len(logs) / count)
