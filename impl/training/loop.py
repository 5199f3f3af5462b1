"""A reference loop under manual optimization, with torchtnt's order of hooks and Lightning's rows."""

import contextlib
import functools
import os
import warnings
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from rich.console import Console
from torch import nn
from torch.optim import Optimizer

from truestep.impl.training import checkpoint, hooks, mistakes
from truestep.impl.training.callbacks import ProgressBar
from truestep.impl.training.feed import Feed
from truestep.impl.training.limits import Limits, is_due, reached
from truestep.impl.training.metrics import MetricLog
from truestep.impl.training.module import Module, configured
from truestep.impl.training.tracker import PHASES, PhaseTracker, _Step

_STEPS = {"train": "training_step", "evaluate": "validation_step", "predict": "predict_step"}


class Loop:
    """Runs `module` where it is, and moves neither it nor the batches."""

    def __init__(
        self,
        module: Module,
        *,
        callbacks: Iterable[Any] = (),
        metrics_path: str | os.PathLike[str] | None = None,
        log_every_n_steps: int = 50,
        progress_bar: bool = True,
        group: Any = None,
    ) -> None:
        if not isinstance(module, Module):
            raise TypeError(f"Loop runs a training.Module, and not {module!r:.60}.")
        self.module, self.callbacks = module, list(callbacks)
        self.tracker = PhaseTracker()
        self.metrics = MetricLog(self.tracker, metrics_path, every_n_steps=log_every_n_steps, group=group)
        self.batch: Any = None
        self.output: Any = None
        """The batch of the step in progress, and for its step-end hooks what the step returned."""
        self._hooks = hooks.collect(module, self.callbacks, self)
        self._feeds = {phase: Feed() for phase in PHASES}
        self._batches: dict[str, Any] = {}
        self._limits, self._predictions = Limits(), list[Any]()
        self._wants_bar = progress_bar
        self._bar: ProgressBar | None = None
        self._stopping = self._owes_row = False
        self._half_done = False
        """Whether an exception ended the latest training step."""
        self._saves: dict[Path, None] = {}
        module._loop = self

    @property
    def optimizers(self) -> list[Optimizer]:
        return self._configured[0]

    @property
    def schedulers(self) -> list[Any]:
        return self._configured[1]

    def fit(
        self,
        train_batches: Iterable[Any],
        eval_batches: Iterable[Any],
        *,
        max_epochs: int | None = None,
        max_steps: int | None = None,
        max_optimizer_steps: int | None = None,
        max_train_steps_per_epoch: int | None = None,
        max_eval_steps_per_epoch: int | None = None,
        evaluate_every_n_steps: int | None = None,
        evaluate_every_n_epochs: int | None = 1,
    ) -> None:
        """Train, and evaluate along the way. With no limit, this goes on until `stop`."""
        totals = (max_epochs, max_steps, max_optimizer_steps)
        caps = (None, max_train_steps_per_epoch, max_eval_steps_per_epoch)
        limits = Limits(*totals, *caps, evaluate_every_n_steps, evaluate_every_n_epochs)
        with self._entered("fit", limits, train=train_batches, evaluate=eval_batches):
            self._train()

    def train(
        self,
        batches: Iterable[Any],
        *,
        max_epochs: int | None = None,
        max_steps: int | None = None,
        max_optimizer_steps: int | None = None,
        max_steps_per_epoch: int | None = None,
    ) -> None:
        limits = Limits(max_epochs, max_steps, max_optimizer_steps, max_steps_per_epoch)
        with self._entered("train", limits, train=batches):
            self._train()

    def evaluate(self, batches: Iterable[Any], *, max_steps_per_epoch: int | None = None) -> dict[str, float]:
        """One epoch. Returns what was logged for it."""
        with self._entered("evaluate", Limits(max_steps_per_epoch=max_steps_per_epoch), evaluate=batches):
            return self._evaluate_or_predict("evaluate")

    def predict(self, batches: Iterable[Any], *, max_steps_per_epoch: int | None = None) -> list[Any]:
        """What the steps return, other than None. A loop predicts once, so that a resumed job does too."""
        outputs = self._predictions = []
        with self._entered("predict", Limits(max_steps_per_epoch=max_steps_per_epoch), predict=batches):
            if self.tracker["predict"].epochs:
                warnings.warn("This loop has predicted already. Make a new one to do it again.", stacklevel=2)
            else:
                self._evaluate_or_predict("predict")
        self._predictions = []
        return outputs

    def stop(self) -> None:
        """Take no further step. The hooks that end the epoch and the run are still called."""
        self._stopping = True

    def request_evaluation(self) -> None:
        """Under `fit`, evaluate after the training step or epoch in progress."""
        if (self.tracker.entry_point, self.tracker.active_phase) != ("fit", "train"):
            raise RuntimeError("An evaluation can be requested only while `fit` is training.")
        self.tracker.evaluation_pending = True

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a checkpoint. During a run that happens once the step or epoch in progress has ended."""
        self._saves[Path(path)] = None
        if not self._batches:
            mistakes.warn_if_half_done(self)
            self._save_if_asked()

    def load(self, path: str | os.PathLike[str], *, module_only: bool = False) -> None:
        """The next run goes on from that checkpoint, or with `module_only` just has its module's state."""
        if self._batches:
            raise RuntimeError("A checkpoint cannot be loaded during a run.")
        (checkpoint.load_module if module_only else checkpoint.load)(self, Path(path))
        self._half_done &= module_only

    @functools.cached_property
    def _configured(self) -> tuple[list[Optimizer], list[Any]]:
        return configured(self.module)

    @contextlib.contextmanager
    def _entered(self, entry_point: str, limits: Limits, **batches: Any) -> Iterator[None]:
        if self._batches:
            raise RuntimeError(
                f"The loop is in {self.tracker.entry_point}, so {entry_point} needs another Loop."
            )
        for phase, given in batches.items():
            if not (isinstance(given, Iterable) or hasattr(given, "__getitem__")):
                raise TypeError(f"The batches to {phase} on must be iterable, and not {given!r:.60}.")
            if not hasattr(self.module, _STEPS[phase]):
                raise TypeError(f"To {phase}, {type(self.module).__name__} needs a {_STEPS[phase]}.")
        if entry_point == "fit" and isinstance(batches["evaluate"], Iterator):
            raise TypeError("The batches to evaluate on are an iterator, which one evaluation would use up.")
        self._hooks = hooks.collect(self.module, self.callbacks, self)
        self.tracker.entry_point, self._limits, self._stopping = entry_point, limits, False
        self.tracker._time_on(next((x.device for x in self.module.parameters()), None))
        outer = self.module._loop
        with contextlib.ExitStack() as stack:
            stack.callback(self._left, outer if outer and outer._batches else self)
            self.module._loop, self._batches = self, batches
            for optimizer in self.optimizers if "train" in batches else ():
                stack.callback(self.tracker.watch(optimizer))
            if self._wants_bar and self.metrics._ranks.own == 0 and (out := Console(stderr=True)).is_terminal:
                self._bar = ProgressBar(out)
                stack.enter_context(self._bar)
            yield

    def _left(self, module_is_in: "Loop") -> None:
        self._batches, self._bar, self.batch, self.output = {}, None, None, None
        self._saves.clear()
        if self.module._toggled and module_is_in is self:
            self.module.untoggle_optimizer(self.module._toggled[0])
        self.module._loop = module_is_in

    def _train(self) -> None:
        tracker, limits = self.tracker, self._limits
        mistakes.warn_if_half_done(self)
        with tracker.in_phase("train"), torch.enable_grad(), _in_mode(self.module, training=True):
            self._call("on_train_start")
            self._finish_pending()
            while self._feeds["train"].mid_epoch or not (self._stopping or limits.out_of_training(tracker)):
                before = tracker["train"]
                self._epoch("train")
                self._save_if_asked()
                self._finish_pending()
                mistakes.check_epoch(self, before)
            self._end("on_train_end")

    def _finish_pending(self) -> None:
        if self.tracker.evaluation_pending and self.tracker.entry_point == "fit":
            self._evaluate_or_predict("evaluate")
        if self._owes_row:
            self._owes_row = False
            self.tracker._close_epoch("train")

    def _evaluate_or_predict(self, phase: str) -> dict[str, float]:
        if self._feeds[phase].is_stale(self.tracker.entry_point):
            self._feeds[phase].close()
            self.tracker._restart_epoch(phase)
        if not self.tracker[phase].steps_in_epoch:
            self.metrics._forget(phase)
        with self.tracker.in_phase(phase), torch.no_grad(), _in_mode(self.module, training=False):
            self._call(f"{hooks.PREFIXES[phase]}_start")
            self._epoch(phase)
            self.tracker._close_epoch(phase)
            self._end(f"{hooks.PREFIXES[phase]}_end")
        return self.metrics._last_epoch

    def _epoch(self, phase: str) -> None:
        tracker, limits, feed, prefix = self.tracker, self._limits, self._feeds[phase], hooks.PREFIXES[phase]
        if not tracker[phase].steps_in_epoch:
            self._call(f"{prefix}_epoch_start")
        with tracker.timed("data"):
            batches = tracker.fetching(
                feed.open(self._batches[phase], tracker.entry_point, tracker.entry_epoch)
            )
        cap, training = limits.per_epoch(phase), phase == "train"
        total = _length(self._batches[phase], cap) if self._bar else None
        step = getattr(self.module, _STEPS[phase])
        starts, ends = self._hooks[f"{prefix}_step_start"], self._hooks[f"{prefix}_step_end"]
        while not (
            self._stopping
            or reached(tracker._progress[phase].steps_in_epoch, cap)
            or (training and limits.out_of_steps(tracker))
        ):
            if (batch := next(batches, feed)) is feed:
                break
            self._step(phase, batch, step, starts, ends)
            if self._bar:
                self._bar.update(self, total)
            if self._saves:
                self._save_if_asked()
            if training and tracker.evaluation_pending:
                self._finish_pending()
        feed.close()
        tracker._count_epoch()
        if training:
            tracker.evaluation_pending |= is_due(tracker.epoch, limits.evaluate_every_n_epochs)
            self._owes_row = True  # It follows the evaluation's.
        self.metrics._summarise(phase, "epoch")  # For the hooks to read. They may still add to it.
        self._call(f"{prefix}_epoch_end")

    def _step(
        self, phase: str, batch: Any, step: Callable[..., Any], starts: list[Any], ends: list[Any]
    ) -> None:
        tracker, self.batch = self.tracker, batch
        with (current := _Step(tracker, batch)):
            for hook in starts:
                hook()
            self._half_done |= phase == "train"
            with tracker.timed("forward"):
                self.output = step(batch, tracker._progress[phase].steps_in_epoch)
            current.count()
            self._feeds[phase].taken += 1
            if phase == "train":
                self._half_done = False
                tracker.evaluation_pending |= is_due(current.number + 1, self._limits.evaluate_every_n_steps)
            elif phase == "predict" and self.output is not None:
                self._predictions.append(self.output)
            for hook in ends:
                hook()
        self.batch = self.output = None

    def _call(self, name: str) -> None:
        for hook in self._hooks[name]:
            hook()

    def _end(self, name: str) -> None:
        self.metrics._refusal = f"{name}, after the last row"
        try:
            self._call(name)
        finally:
            self.metrics._refusal = None
        self._save_if_asked()

    def _save_if_asked(self) -> None:
        paths, self._saves = self._saves, {}
        for path in paths:
            checkpoint.save(self, path)


@contextlib.contextmanager
def _in_mode(module: nn.Module, *, training: bool) -> Iterator[None]:
    """A submodule that was put in eval mode stays so while training, unless the whole module was."""
    before = [(each, each.training) for each in module.modules()]
    if not (training and module.training):
        module.train(training)
    try:
        yield
    finally:
        for each, was in before:
            each.training = was


def _length(batches: Any, cap: int | None) -> int | None:
    try:
        return len(batches) if cap is None else min(len(batches), cap)
    except TypeError:
        return cap
