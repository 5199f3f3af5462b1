"""Why a case is undecided, and what would settle it."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field

from truestep.bench.gate import decision
from truestep.bench.gate.cases import Case

_CONTENDED = 0.1
"""The share of their time that threads may wait for a core, before that is taken for the cause."""


@dataclass
class Costs:
    """In seconds."""

    seconds: float = 0
    """Of the whole run."""
    start_up: float = 0
    """Of a round's two interpreters, with their imports."""
    pairs: dict[str, float] = field(default_factory=dict)
    """Of one pair, by case."""

    def round(self, cases: Sequence[Case]) -> float:
        usual = statistics.fmean(self.pairs.values()) if self.pairs else 0
        return self.start_up + max(self.start_up, sum(self.pairs.get(case.name, usual) for case in cases))


def undecided(case: Case, count: int, still_open: Sequence[Case], costs: Costs) -> str:
    """For one of `count` cases."""
    logs = case.worsenings()
    waiting = statistics.fmean(x.contention for pair in case.pairs for x in pair.values()) if logs else 0
    if waiting > _CONTENDED and len(logs) >= decision.LEAST_PAIRS:
        return (
            f"its threads waited for a core for {waiting:.0%} of their time, so the machine is busy or "
            "has too few cores. Run it on an idle machine, or on one thread with OMP_NUM_THREADS=1"
        )
    cause = _cause(case, logs, still_open, costs)
    if not costs.start_up:
        return f"{cause}. Leave out --budget"
    needed = decision.pairs_needed(logs, case.threshold, count)
    if needed is None:
        most = decision.threshold_within_reach(logs, count)
        return f"{cause}. No budget is likely to settle it, but --threshold {_rounded_up(100 * most):g} would"
    budget = costs.seconds + (needed - len(logs)) * costs.round(still_open)
    return f"{cause}. About --budget {math.ceil(_rounded_up(budget))} would settle it"


def _cause(case: Case, logs: Sequence[float], still_open: Sequence[Case], costs: Costs) -> str:
    if len(logs) >= decision.USUAL_PAIRS:
        spread = math.expm1(statistics.stdev(logs))
        if spread < case.threshold:
            return "its change is close to the threshold"
        return f"its pairs differ by {f'about {spread:.0%}' if spread < 1 else 'more than a factor of two'}"
    few = f"there was time for {f'only {len(logs)}' if logs else 'no'} pair{'s' * (len(logs) > 1)}"
    own, whole = costs.pairs.get(case.name, 0), costs.round(still_open)
    if not whole:
        return few
    if costs.start_up >= whole / 2:
        return f"{few}, since its imports take {_rounded_up(costs.start_up):g} s in every round"
    if own >= whole / 4:
        return f"{few}, since one takes {_rounded_up(own):g} s with its setup"
    return f"{few}, since a round of the open cases takes {_rounded_up(whole):g} s"


def _rounded_up(value: float) -> float:
    """To two digits."""
    step = 10.0 ** (math.floor(math.log10(value)) - 1)
    return round(math.ceil(value / step) * step, 6)
