"""Times the contenders for one case of a part, each after it has been shown to be right."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch

from truestep.bench.measure import footprint
from truestep.bench.measure.timing import take_turns
from truestep.bench.optim.comparison import Effort
from truestep.verify.core.errors import CannotRun, Violation

Call: TypeAlias = Callable[[], object]


@dataclass
class Row:
    """An entry of a result file's "part_timings". One that is not shown to be right has no figures."""

    part: str
    case: str
    threads: int
    contender: str
    counts: bool
    """Whether it is truestep's, so that its verdict bears on the status."""
    verdict: str = "pass"
    reason: str | None = None
    seconds: float | None = None
    seconds_low: float | None = None
    seconds_high: float | None = None
    samples: int | None = None
    baseline: str | None = None
    """The fastest correct contender that is not truestep's."""
    speedup: float | None = None
    bytes_per_second: float | None = None
    limit_bytes_per_second: float | None = None
    peak_extra_bytes: int | None = None


@dataclass(frozen=True)
class Race:
    part: str
    case: str
    contenders: Mapping[str, Callable[[], Call]]
    """Each makes the call to time, which it has warmed up and checked, or raises a Violation."""
    bytes_moved: int | None = None
    bare_passes: Mapping[str, Call] = dataclasses.field(default_factory=dict)
    """Ways to move as many bytes and do nothing else."""
    holds_tensors: bool = True

    def run(self, device: str, effort: Effort, seed: int) -> list[dict[str, Any]]:
        rows, calls = {}, dict(self.bare_passes)
        for name, prepare in self.contenders.items():
            row = rows[name] = Row(
                self.part, self.case, torch.get_num_threads(), name, name.startswith("truestep")
            )
            try:
                calls[name] = prepare()
                if self.holds_tensors:
                    row.peak_extra_bytes = footprint.measure(calls[name], device).peak_extra_bytes
            except (Violation, CannotRun) as error:
                row.verdict, row.reason = "fault" if isinstance(error, Violation) else "untested", str(error)
        timings = take_turns(
            calls,
            seconds_each=effort.seconds_each,
            least_samples=effort.least_samples,
            synchronise=(lambda: None)
            if device == "cpu"
            else functools.partial(torch.cuda.synchronize, device),
            seed=seed,
        )
        timed = {name: timings[name] for name in rows if name in timings}
        baseline = min(
            (name for name in timed if not rows[name].counts), key=lambda x: timed[x].median, default=None
        )
        for name, timing in timed.items():
            row = rows[name]
            row.seconds, row.seconds_low, row.seconds_high, row.samples = dataclasses.astuple(timing)
            if baseline:
                row.baseline, row.speedup = baseline, timed[baseline].median / timing.median
            if self.bytes_moved:
                row.bytes_per_second = self.bytes_moved / timing.median
                row.limit_bytes_per_second = self.bytes_moved / min(
                    timings[x].median for x in self.bare_passes
                )
        return list(map(dataclasses.asdict, rows.values()))
