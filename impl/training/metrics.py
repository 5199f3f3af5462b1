"""Logs metrics by step and by epoch, with Lightning's defaults, names and rows."""

import math
import os
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from truestep.impl import arguments
from truestep.impl.training import validation, values
from truestep.impl.training.aggregates import Aggregate
from truestep.impl.training.metric import Metric, Settings
from truestep.impl.training.metrics_file import Mark, MetricsFile
from truestep.impl.training.ranks import Ranks
from truestep.impl.training.tracker import PhaseTracker

FORMAT = 1
_MOST_ON_DEVICE = 1024
"""Values that may wait on a device for the next row, before they are read anyway."""


class MetricLog:
    """Follows `tracker`, and writes a row to `path` when it ends a step or an epoch."""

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
        self._metrics: dict[tuple[str, bool, str], Metric] = {}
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
        phase, step = tracker.active_phase, tracker._step
        if self._refusal or phase is None or phase == "predict":
            where = self._refusal or (
                "predict" if phase else "no phase. Put it inside `tracker.in_phase(...)`"
            )
            raise RuntimeError(f"{name!r} has no row to go into, since it is logged in {where}.")
        if not isinstance(name, str):
            raise TypeError(f"A metric's name must be a string, not {name!r:.60}.")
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
        metric = self._metrics.get((phase, step is not None, name))
        if metric is None or metric.settings != given:
            metric = Metric(phase, step is not None, name, Settings(*given))
            metric.check_compatible(self._metrics.values())
            self._metrics[phase, step is not None, name] = metric
        self._on_device |= type(number) is not float
        if step is not None:
            self._staged.append((metric, number, weight, step.number))
        else:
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
        self._read_waiting()
        return {
            "format": FORMAT,
            "metrics": [
                [x.phase, x.in_step, x.name, list(x.settings), x.last, x.aggregate and x.aggregate.saved()]
                for x in self._metrics.values()
            ],
            "latest": dict(self._latest),
            "shown": dict(self._shown),
            "not_finite": dict(self._not_finite),
            "file": self._file.mark() if self._file else None,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """The next row follows those that had been written when `state` was saved."""
        self._tracker._between_steps("Loading")
        keys = ("metrics", "latest", "shown", "not_finite", "file")
        validation.check_saved("state of a MetricLog", state, keys, FORMAT)
        try:
            metrics = [
                Metric(phase, in_step, name, Settings(*settings), last, sums and Aggregate.loaded(sums))
                for phase, in_step, name, settings, last, sums in state["metrics"]
            ]
            latest, shown, not_finite = (dict(state[key]) for key in keys[1:4])
            mark = Mark(*state["file"] or ())
        except (TypeError, ValueError) as error:
            raise ValueError(f"The state of the MetricLog is damaged: {error}") from None
        if self._file and self._ranks.own == 0:
            self._file.resume(mark)
        self._metrics = {(x.phase, x.in_step, x.name): x for x in metrics}
        self._latest, self._shown, self._not_finite, self._waiting = latest, shown, not_finite, []

    def _read_waiting(self) -> None:
        """Read the logged values, which waits for any that are on a device."""
        waiting, self._waiting, self._on_device = self._waiting, [], False
        newly_not_finite = []
        for metric, given, weight, step in waiting:
            value, settings = float(given), metric.settings
            if settings.on_step:
                metric.last = value
                self._publish(metric, "step", value)
            if settings.on_epoch:
                metric.aggregate = metric.aggregate or Aggregate(settings.reduce_fx)
                metric.aggregate.add(value, weight)
            if not math.isfinite(value) and metric.name not in self._not_finite:
                self._not_finite[metric.name] = f"{value} at {metric.phase} step {step}"
                newly_not_finite.append(metric.name)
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
        own = [] if phase == "train" and steps % self._every else self._metrics.values()
        if any(x.phase == phase and x.settings.on_step for x in own):
            place = {"step": steps - 1} | ({"epoch": epochs} if phase == "train" else {})
            self._write(self._summarise(phase, "step"), place)
        elif not self._on_device or len(self._waiting) >= _MOST_ON_DEVICE:
            self._read_waiting()
        if phase == "train" and self._tracker.evaluation_pending:
            self._warn_of_open_evaluation()

    def _warn_of_open_evaluation(self) -> None:
        if self._tracker.entry_point == "fit" and self._tracker["evaluate"].steps_in_epoch:
            warnings.warn(
                "Training goes on, but the last evaluation has not ended, so its values will be mixed into "
                "the next one's. Call tracker.end_epoch() inside the evaluate phase.",
                stacklevel=4,
            )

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
        self._read_waiting()
        metrics = [x for x in self._metrics.values() if x.phase == phase]
        parts = {x.column(kind): part for x in metrics if (part := x.part(kind))}
        filled = {x.column(kind): x for x in metrics if x.part(kind)}
        synced = any(x.settings.sync_dist and (kind == "epoch" or x.settings.on_step) for x in metrics)
        if synced or (kind == "epoch" and self._ranks.group is not None):
            own = {column: parts[column] for column, metric in filled.items() if metric.settings.sync_dist}
            parts |= self._ranks.reduce(phase, own, at_epoch_end=kind == "epoch")
        row = {column: part.value() for column, part in parts.items()}
        for column, value in row.items():
            if column in filled:
                self._publish(filled[column], kind, value)
            elif kind == "epoch":
                self._latest[column] = value
        return row

    def _write(self, row: dict[str, float], place: dict[str, int]) -> None:
        if row and self._file and self._ranks.own == 0:
            self._file.append(row | place)


def _size_of(name: str, batch: Any) -> int:
    if (size := values.batch_size(batch)) is None:
        raise ValueError(
            f"The epoch's mean of {name!r} is weighted by the batch's size, but the batch, {batch!r:.40}, "
            "has no tensor to take it from. Give batch_size."
        )
    return size
