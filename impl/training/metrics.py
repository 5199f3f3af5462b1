"""Logs metrics by step and by epoch, with Lightning's defaults, names and rows."""

import math
import numbers
import os
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from truestep.impl import arguments
from truestep.impl.training import validation, values
from truestep.impl.training.aggregates import Aggregate
from truestep.impl.training.metric import Metric, Settings, synced, value_of
from truestep.impl.training.metrics_file import Mark, MetricsFile
from truestep.impl.training.ranks import END, Point, Ranks
from truestep.impl.training.tracker import PhaseTracker, _Step

FORMAT = 2
_MOST_ON_DEVICE = 1024
"""Values that may wait on a device for the next row, before they are read anyway."""


class MetricLog:
    """Follows `tracker`, and writes a row to `path` when it ends a step or an epoch."""

    _hold: Callable[[OSError], None] | None = None
    """Takes the error of a failed write, for a loop to raise where it can still be saved."""

    def __init__(
        self,
        tracker: PhaseTracker,
        path: str | os.PathLike[str] | None = None,
        *,
        every_n_steps: int = 50,
        group: Any = None,
    ) -> None:
        if not isinstance(tracker, PhaseTracker):
            raise TypeError(f"MetricLog follows a PhaseTracker, and not {tracker!r:.60}.")
        self._tracker, self._ranks = tracker, Ranks(group)
        self._every = arguments.whole("every_n_steps", every_n_steps, 1)
        self._file = None if path is None else MetricsFile(Path(path))
        self._set_metrics([])
        self._latest: dict[str, float] = {}
        self._last_epoch: dict[str, float] = {}
        self._shown: dict[str, float] = {}
        self._not_finite: dict[str, str] = {}
        # What has been logged, with its weight and its step: in the step in progress, and before that.
        self._staged: list[tuple[Metric, float | Tensor, int, int]] = []
        self._waiting: list[tuple[Metric, float | Tensor, int, int]] = []
        self._on_device = False
        self._refusal: str | None = None
        tracker._listeners.append(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._set_metrics(list(self._metrics.values()))

    def log(
        self,
        name: str,
        value: Any,
        *,
        on_step: bool | None = None,
        on_epoch: bool | None = None,
        reduce_fx: str | Callable[..., Any] = "mean",
        batch_size: int | None = None,
        prog_bar: bool = False,
        sync_dist: bool = False,
    ) -> None:
        """By default a value counts for the step in a training step, and for the epoch anywhere else."""
        tracker = self._tracker
        phase, step = tracker._phases[-1] if tracker._phases else None, tracker._step
        if self._refusal or phase is None or phase == "predict":
            where = self._refusal or (
                "predict" if phase else "no phase. Put it inside `tracker.in_phase(...)`"
            )
            raise RuntimeError(f"{name!r} has no row to go into, since it is logged in {where}.")
        if type(name) is not str:
            name = validation.name("A metric's name", name)
        by_step = step is not None and phase == "train"
        given = (
            by_step if on_step is None else bool(on_step),
            not by_step if on_epoch is None else bool(on_epoch),
            "mean" if reduce_fx == "mean" else values.reduction(name, reduce_fx),
            bool(prog_bar),
            bool(sync_dist),
        )
        number = value if type(value) is float else values.scalar(name, value)
        weight = 1 if batch_size is None else arguments.whole("batch_size", batch_size)
        if given[2] != "mean":
            weight = 1
        elif batch_size is None and given[1] and step is not None:
            weight = step.size = step.size or _size_of(name, step.batch)
        elif batch_size is None and sync_dist and step is not None and self._ranks.count > 1:
            weight = _size_across_ranks(name, step)
        if type(number) is not float:
            if getattr(number, "is_meta", False):
                raise ValueError(f"{name!r} is on the meta device, so it has no value to log.")
            self._on_device = True
        metric = self._metrics.get((phase, step is not None, name))
        if metric is None or metric.settings != given:
            earlier, metric = metric, Metric(phase, step is not None, name, Settings(*given))
            metric.check(earlier, self._columns)
            self._add(metric)
        if step is not None:
            self._staged.append((metric, number, weight, step.number))
            return
        if phase == "evaluate":
            if metric.aggregate:
                tracker._check_ended()
            tracker._unended = tracker._unended or "logged"
        self._waiting.append((metric, number, weight, tracker.step))
        self._read_waiting()

    @property
    def latest(self) -> dict[str, float]:
        """Lightning's `callback_metrics`: the last value of each training step's and each epoch's column."""
        self._read_waiting()
        found = dict(self._latest)
        for metric, value, _, _ in self._staged:
            if metric.settings.on_step and metric.phase == "train":
                found[metric.name] = found[metric.column("step")] = float(value)
        return found

    @property
    def shown(self) -> dict[str, float]:
        """For a progress bar. It never waits for a device, so values from one are as old as the last row."""
        return dict(self._shown)

    @property
    def not_finite(self) -> dict[str, str]:
        """Where each name first was NaN or infinite."""
        self._read_waiting()
        return dict(self._not_finite)

    def state_dict(self) -> dict[str, Any]:
        """Plain data, this rank's own. As with the tracker, a step in progress is not in it."""
        self._tracker._check_whole()
        self._read_waiting()
        return {
            "format": FORMAT,
            "metrics": [x.saved() for x in self._metrics.values()],
            "steps_behind": self._ranks.steps_behind,
            "latest": dict(self._latest),
            "shown": dict(self._shown),
            "not_finite": dict(self._not_finite),
            "file": self._file.mark() if self._file else None,
            "unwritten": [dict(row) for row in self._file.unwritten] if self._file else [],
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """The next row follows those that had been written when `state` was saved."""
        self._tracker._between_steps("Loading")
        keys = ("metrics", "latest", "shown", "not_finite", "file")
        validation.check_saved("state of a MetricLog", state, keys, FORMAT)
        try:
            metrics = [Metric.loaded(x) for x in state["metrics"]]
            steps_behind = int(state.get("steps_behind", 0))  # Format 1 has neither of these.
            unwritten = tuple(dict(row) for row in state.get("unwritten", ()))
            latest, shown, not_finite = (
                {str.__str__(name): x for name, x in dict(state[key]).items()} for key in keys[1:4]
            )
            mark = Mark(*state["file"] or ())
        except (TypeError, ValueError) as error:
            raise ValueError(f"The state of the MetricLog is damaged: {error}") from None
        if self._file and self._ranks.own == 0:
            self._file.resume(mark, unwritten)
        self._set_metrics(metrics)
        self._latest, self._shown, self._not_finite, self._waiting = latest, shown, not_finite, []
        self._staged, self._ranks.steps_behind = [], steps_behind

    def _set_metrics(self, metrics: list[Metric]) -> None:
        self._metrics: dict[tuple[str, bool, str], Metric] = {}
        self._columns: dict[tuple[str, str, str], Metric] = {}
        # Each phase and kind of row that this rank fills, and each that some rank is known to share.
        self._rows: set[tuple[str, str]] = set()
        self._shared: set[tuple[str, str]] = set()
        for metric in metrics:
            self._add(metric)

    def _add(self, metric: Metric) -> None:
        for column in metric.columns():
            self._columns[column] = metric
            self._rows.add(column[:2])
        self._expect(metric)
        self._metrics[metric.phase, metric.in_step, metric.name] = metric

    def _expect(self, metric: Metric) -> None:
        if metric.settings.sync_dist:
            self._shared.add((metric.phase, "epoch"))
            if metric.settings.on_step:
                self._shared.add((metric.phase, "step"))

    def _read_waiting(self) -> None:
        """Read the logged values, which waits for any that are on a device."""
        tracker, newly_not_finite = self._tracker, []
        if self._on_device:  # The long wait comes first, while Ctrl-C can still do no harm.
            self._waiting = [(metric, float(x), weight, step) for metric, x, weight, step in self._waiting]
        tracker._updating += 1
        waiting, self._waiting, self._on_device = self._waiting, [], bool(self._staged and self._on_device)
        for metric, given, weight, step in waiting:
            value, settings = float(given), metric.settings
            if settings.on_step:
                metric.last = value
                self._publish(metric, "step", value)
                if settings.sync_dist:
                    _, steps, in_epoch = tracker._progress[metric.phase]
                    metric.last_weight, metric.last_step = weight, step - (steps - in_epoch)
            if settings.on_epoch:
                metric.aggregate = metric.aggregate or Aggregate(settings.reduce_fx)
                metric.aggregate.add(value, weight)
            if not math.isfinite(value) and metric.name not in self._not_finite:
                self._not_finite[metric.name] = f"{value} at {metric.phase} step {step}"
                newly_not_finite.append(metric.name)
        tracker._updating -= 1
        for name in newly_not_finite:
            warnings.warn(f"The metric {name!r} is {self._not_finite[name]}.", RuntimeWarning, stacklevel=2)

    def _publish(self, metric: Metric, kind: str, value: float) -> None:
        column = metric.column(kind)
        if metric.phase == "train" or kind == "epoch":
            self._latest[metric.name] = self._latest[column] = value
        if metric.settings.prog_bar:
            self._shown[column] = value

    def _step_failed(self) -> None:
        self._staged.clear()

    def _step_ended(self, phase: str) -> None:
        self._waiting += self._staged
        self._staged.clear()
        epochs, steps, _ = self._tracker._progress[phase]
        is_due = phase == "evaluate" or (
            phase == "train" and not (steps + self._ranks.steps_behind) % self._every
        )
        if is_due and ((phase, "step") in self._rows or self._ranks.count > 1):
            place = {"step": steps - 1} | ({"epoch": epochs} if phase == "train" else {})
            self._write(self._summarise(phase, "step"), place)
        elif not self._on_device or len(self._waiting) >= _MOST_ON_DEVICE:
            self._read_waiting()

    def _epoch_ended(self, phase: str) -> None:
        row = self._last_epoch = self._summarise(phase, "epoch")
        self._forget(phase)
        epochs, steps, in_epoch = self._tracker["train"]
        if self._tracker.entry_point in ("fit", "train"):  # The row belongs to the latest training batch.
            epochs, steps = max(epochs - (not in_epoch), 0), max(steps - 1, 0)
        self._write(row, {"epoch": epochs, "step": steps})

    def _forget(self, phase: str) -> None:
        self._read_waiting()
        for metric in self._metrics.values():
            if metric.phase == phase:
                metric.last = metric.aggregate = None

    def _summarise(self, phase: str, kind: str) -> dict[str, float]:
        """The values of a step's row or an epoch's, which also become the latest."""
        has_own = kind == "epoch" or (phase, kind) in self._rows
        if has_own or not self._on_device or len(self._waiting) >= _MOST_ON_DEVICE:
            self._read_waiting()
        own = [x for x in self._metrics.values() if x.phase == phase] if has_own else []
        columns = {x.column(kind): [x] for x in own if x.has_value(kind)}
        if phase != "predict" and self._ranks.count > 1:
            columns |= {same[0].column(kind): same for same in self._exchange(phase, kind, own)}
        row = {column: value_of(same, kind) for column, same in columns.items()}
        for column, same in columns.items():
            self._publish(same[0], kind, row[column])
        return row

    def _exchange(self, phase: str, kind: str, own: list[Metric]) -> list[list[Metric]]:
        step = END if kind == "epoch" else self._tracker[phase].steps_in_epoch
        needed = (phase, kind) in self._shared or (kind == "epoch" and self._ranks.group is not None)
        ranks = self._ranks.meet(self._point(phase, step), own, needed=needed)
        for metrics in ranks:
            for metric in metrics:
                self._expect(metric)
        return synced(ranks, kind)

    def _point(self, phase: str, step: float) -> Point:
        epochs, steps, _ = self._tracker["train"]
        return Point(
            phase, step, steps, epochs if (self._tracker.entry_point, phase) == ("fit", "evaluate") else None
        )

    def _write(self, row: dict[str, float], place: dict[str, int]) -> None:
        if row and self._file and self._ranks.own == 0:
            try:
                self._file.append(row | place)
            except OSError as error:
                if not self._hold:
                    raise
                self._hold(error)


def _size_across_ranks(name: str, step: _Step) -> int:
    """A step with no batch, or with one number for a batch, is one sample."""
    if step.batch is None or isinstance(step.batch, numbers.Number):
        return 1
    step.size = step.size or _size_of(name, step.batch)
    return step.size


def _size_of(name: str, batch: Any) -> int:
    if (size := values.batch_size(batch)) is None:
        raise ValueError(
            f"The mean of {name!r} is weighted by the batch's size, but the batch, {batch!r:.40}, "
            "has no tensor to take it from. Give batch_size."
        )
    return size
