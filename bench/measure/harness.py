"""Checks each contender, and then times those that are right, side by side."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from truestep.bench.measure.footprint import Footprint
from truestep.bench.measure.streaming import StreamingLimit
from truestep.bench.measure.timing import Call, take_turns
from truestep.verify.core.errors import CannotRun, Violation
from truestep.verify.core.results import Verdict


@dataclass(frozen=True)
class Effort:
    seconds_each: float
    least_samples: int
    brief: bool = False
    """Whether to leave out the costliest cases and contenders, as `truestep run` does."""


BRIEF = Effort(seconds_each=0.06, least_samples=3, brief=True)
CAREFUL = Effort(seconds_each=1.0, least_samples=5)


class Unavailable(CannotRun):
    """A contender's class refuses it on this device, so it has no bearing on the verdict."""


class Checked(NamedTuple):
    """A call that has been warmed up and shown to be right."""

    call: Call
    footprint: Footprint | None = None
    restore: Call | None = None
    """Puts back an input that the call uses as scratch space. It is not timed."""
    state_bytes_per_parameter: float | None = None


@dataclass(frozen=True)
class Contender:
    name: str
    check: Callable[[], Checked]
    """It raises a Violation if the result is wrong, and CannotRun if that cannot be told."""
    counts: bool
    """Whether its verdict bears on the exit status."""
    is_peer: bool
    """Whether it may be the one that speed-ups are measured against."""
    labels: Mapping[str, Any]
    streaming_limit: Callable[[], StreamingLimit | None] | None = None
    """Its own, if it moves other bytes than the rest."""


@dataclass
class Row:
    """One contender's result. One that is not shown to be right has no figures."""

    labels: Mapping[str, Any]
    counts: bool
    verdict: Verdict = "pass"
    reason: str | None = None
    seconds: float | None = None
    seconds_low: float | None = None
    seconds_high: float | None = None
    samples: int | None = None
    baseline: str | None = None
    """The fastest correct peer."""
    speedup: float | None = None
    """That peer's time, over this one's."""
    bytes_per_second: float | None = None
    limit_bytes_per_second: float | None = None
    peak_extra_bytes: int | None = None
    foreach_calls: int | None = None
    state_bytes_per_parameter: float | None = None

    def as_json(self) -> dict[str, Any]:
        """An entry of a result file's "timings" or "part_timings"."""
        fields = dataclasses.asdict(self)
        return {**fields.pop("labels"), **fields}


@dataclass(frozen=True)
class Comparison:
    """Contenders that do the same work."""

    labels: Mapping[str, Any]
    contenders: Sequence[Contender]
    streaming_limit: Callable[[], StreamingLimit | None] | None = None
    """Called after the checks, which may be what finds out how much state there is."""

    def run(self, device: str, effort: Effort, seed: int) -> list[Row]:
        rows, calls, restores = {}, {}, {}
        for contender in self.contenders:
            labels = {**self.labels, "threads": torch.get_num_threads(), **contender.labels}
            row = rows[contender.name] = Row(labels, contender.counts)
            try:
                calls[contender.name], footprint, restore, row.state_bytes_per_parameter = contender.check()
            except (Violation, CannotRun) as error:
                row.verdict, row.reason = "fault" if isinstance(error, Violation) else "untested", str(error)
                row.counts &= not isinstance(error, Unavailable)
            else:
                if restore:
                    restores[contender.name] = restore
                if footprint:
                    row.peak_extra_bytes, row.foreach_calls = dataclasses.astuple(footprint)

        shared = self.streaming_limit() if self.streaming_limit and calls else None
        passed = [x for x in self.contenders if x.name in calls]
        limits = {x.name: x.streaming_limit() if x.streaming_limit else shared for x in passed}
        owners = {x: "" if x is shared else f" for {name}" for name, x in limits.items() if x}
        passes = {name + owner: call for x, owner in owners.items() for name, call in x.passes.items()}
        durations = take_turns(
            calls | passes,
            seconds_each=effort.seconds_each,
            least_samples=effort.least_samples,
            synchronise=functools.partial(getattr(torch, torch.device(device).type).synchronize, device),
            seed=seed,
            restores=restores,
        )
        seconds = {name: duration.median for name, duration in durations.items()}
        peers = [x.name for x in passed if x.is_peer]
        peer = min(peers, key=seconds.__getitem__, default=None)
        for name in calls:
            row = rows[name]
            row.seconds, row.seconds_low, row.seconds_high, row.samples = dataclasses.astuple(durations[name])
            if peer:
                row.baseline, row.speedup = peer, seconds[peer] / seconds[name]
            if limit := limits[name]:
                least = min(seconds[x + owners[limit]] for x in limit.passes)
                row.bytes_per_second = limit.bytes_moved / seconds[name]
                row.limit_bytes_per_second = limit.bytes_moved / least
        if shared and effort.brief:  # Later comparisons need time only the quickest.
            quickest = min(shared.passes, key=seconds.__getitem__)
            shared.passes = {quickest: shared.passes[quickest]}
        return list(rows.values())
