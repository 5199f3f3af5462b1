"""Spends the budget. A round starts a fresh interpreter for each side, and gives each open case one pair."""

import random
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence

from truestep.bench.gate import decision, outcome, pairs
from truestep.bench.gate.advice import Costs
from truestep.bench.gate.cases import Case
from truestep.bench.gate.outcome import CaseOutcome, CaseVerdict, Measurement
from truestep.bench.gate.pairing import Pairing
from truestep.verify.core.progress import Progress

_ROUNDS = 50
"""One turn of every case takes this share of the budget, apart from starting and warming up."""
_PAIR_SECONDS = (0.1, 1.0)
_MOST_FORKS = 8


def whose_turn(cases: Sequence[Case], spent: Mapping[str, float], budget: float) -> list[Case]:
    """A slow case sits rounds out while it is far ahead in time, so that it cannot starve the quick ones."""
    most = min(spent[case.name] for case in cases) + budget / len(cases) / 2
    return [case for case in cases if spent[case.name] <= most]


class Rounds:
    def __init__(
        self, pairings: Mapping[str, Pairing], overtime: float = 0, until_slower: bool = False
    ) -> None:
        """`overtime` is how many seconds past the budget may go to cases that have only a few pairs. With
        `until_slower`, the first case that is slower ends the run."""
        self._pairings, self._overtime, self._until_slower = pairings, overtime, until_slower
        self._rng = random.Random()

    def run(self, cases: Sequence[Case], budget: float, progress: Progress) -> Measurement:
        """Measures each case until it has an outcome or the budget ends. It never cuts a pair short."""
        decided: dict[str, CaseOutcome] = {}

        def still_open() -> list[Case]:
            for case in cases:
                if case.name not in decided and (found := outcome.settled(case, len(cases))):
                    decided[case.name] = found
            return [case for case in cases if case.name not in decided]

        def enough() -> bool:
            return self._until_slower and any(x.verdict is CaseVerdict.SLOWER for x in decided.values())

        self._seconds = min(max(budget / _ROUNDS / max(len(cases), 1), _PAIR_SECONDS[0]), _PAIR_SECONDS[1])
        self._costs, interrupted = Costs(), False
        spent = {case.name: 0.0 for case in cases}
        try:
            for pairing, own in self._by_environment(cases):
                pairing.try_new(own)
            self._end = time.monotonic() + budget
            while (
                left := [x for x in still_open() if self._has_time(x, self._costs.start_up)]
            ) and not enough():
                for pairing, due in self._by_environment(whose_turn(left, spent, budget)):
                    self._round(pairing, due, spent, lambda x: progress(x, len(decided), len(cases)))
            self._costs.seconds = time.monotonic() - (self._end - budget)
            for pairing, own in self._by_environment([] if self._until_slower else cases):
                pairing.try_own_files(own)
        except KeyboardInterrupt:
            interrupted = True
        decided.clear()
        left = still_open()
        costs = None if interrupted else self._costs
        decided |= {case.name: outcome.last_look(case, len(cases), left, costs) for case in left}
        return Measurement([decided[case.name] for case in cases], not left, interrupted)

    def _by_environment(self, cases: Sequence[Case]) -> list[tuple[Pairing, list[Case]]]:
        groups = (
            (x, [case for case in cases if case.environment == name]) for name, x in self._pairings.items()
        )
        return [(pairing, own) for pairing, own in groups if own]

    def _has_time(self, case: Case, ahead: float = 0) -> bool:
        overtime = self._overtime if len(case.pairs) < decision.USUAL_PAIRS else 0
        return time.monotonic() + ahead < self._end + overtime

    def _round(
        self,
        pairing: Pairing,
        cases: Sequence[Case],
        spent: dict[str, float],
        announce: Callable[[str], None],
    ) -> None:
        forks: dict[str, list[pairs.Pair]] = defaultdict(list)
        began = time.monotonic()
        if not self._costs.pairs or self._costs.start_up > sum(self._costs.pairs.values()):
            announce(
                "importing the benchmarks"
            )  # A log has a line only now and then: it names what takes long.
        with pairing.workers(cases) as workers:
            self._costs.start_up = time.monotonic() - began
            for case in self._turns(cases):
                announce(case.name)
                began, own = time.monotonic(), forks[case.name]
                pair = pairing.pair(case, workers, self._seconds)
                took = time.monotonic() - began
                if pair is None:
                    self._end += took  # A hang does not take the other cases' budget.
                    continue
                # Forks of one interpreter are alike, so together they are one piece of evidence.
                if own:
                    case.pairs[-1] = pairs.mean([*own, pair])
                else:
                    case.pairs.append(pair)
                own.append(pair)
                spent[case.name] += took
                self._costs.pairs[case.name] = took

    def _turns(self, cases: Sequence[Case]) -> Iterator[Case]:
        """Each case once, and again until measuring has taken as long as the interpreters took to start."""
        enough = time.monotonic() + self._costs.start_up
        for fork in range(_MOST_FORKS):
            for case in self._rng.sample(cases, len(cases)):
                if fork and time.monotonic() > min(enough, self._end):
                    return
                if case.measurable and self._has_time(case):
                    yield case
