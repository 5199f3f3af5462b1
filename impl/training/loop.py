"""A reference loop under manual optimization, with torchtnt's order of hooks and Lightning's rows."""

import contextlib
import functools
import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from rich.console import Console
from torch import nn
from torch.optim import Optimizer

from truestep.impl.training import checkpoint, hooks, mistakes, randomness
from truestep.impl.training.callbacks import ProgressBar
from truestep.impl.training.feed import Feed
from truestep.impl.training.interruptions import Interruptions
from truestep.impl.training.limits import Limits, is_due, reached
from truestep.impl.training.metrics import MetricLog
from truestep.impl.training.module import Module, configured
from truestep.impl.training.rollback import Rollback
from truestep.impl.training.sections import Timed
from truestep.impl.training.tracker import PHASES, PhaseTracker, _Step

_STEPS = {"train": "training_step", "evaluate": "validation_step", "predict": "predict_step"}


class PredictedAlready(RuntimeError):
    pass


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
        self._stopping = self._owes_row = self._returned_a_loss = False
        self._interruptions = Interruptions()
        self._resuming = False
        """Whether the next training goes on from a checkpoint or from a run that did not end."""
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
        self._run_alone("evaluate", batches, max_steps_per_epoch)
        return self.metrics._last_epoch

    def predict(self, batches: Iterable[Any], *, max_steps_per_epoch: int | None = None) -> list[Any]:
        """What the steps return, other than None. A loop predicts once, so that a resumed job does too."""
        if self.tracker["predict"].epochs:
            raise PredictedAlready(
                "This loop has predicted already. To do it again, make a new Loop, and load a checkpoint "
                "into it with module_only=True."
            )
        self._predictions = []
        self._run_alone("predict", batches, max_steps_per_epoch)
        outputs, self._predictions = self._predictions, []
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
        if self._batches:
            self._saves[Path(path)] = None
        else:
            checkpoint.save(self, Path(path))

    def load(self, path: str | os.PathLike[str], *, module_only: bool = False) -> None:
        """The next run goes on from that checkpoint, or with `module_only` just has its module's state."""
        if self._batches:
            raise RuntimeError("A checkpoint cannot be loaded during a run.")
        (checkpoint.load_module if module_only else checkpoint.load)(self, Path(path))
        self._resuming |= not module_only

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
        if "train" in batches and (refusal := self._interruptions.refusal()):
            raise RuntimeError(f"Training cannot go on, since {refusal}")
        for phase, given in batches.items():
            if phase == "train" or not self._feeds[phase].is_stale(entry_point):
                self._feeds[phase].check(given, entry_point)
        self._hooks = hooks.collect(self.module, self.callbacks, self)
        self.tracker.entry_point, self._limits, self._stopping = entry_point, limits, False
        self.tracker._time_on(next((x.device for x in self.module.parameters()), None))
        outer = self.module._loop
        with contextlib.ExitStack() as stack:
            stack.enter_context(self._interruptions.during_a_run())
            stack.callback(self._left, outer if outer and outer._batches else self)
            self.module._loop, self._batches = self, batches
            self.metrics._hold = self._interruptions.hold
            for optimizer in self.optimizers if "train" in batches else ():
                stack.callback(self.tracker.watch(optimizer))
            if self._wants_bar and self.metrics._ranks.own == 0 and (out := Console(stderr=True)).is_terminal:
                self._bar = ProgressBar(out)
                stack.enter_context(self._bar)
            try:
                yield
                self._pause(goes_on=False)
            except BaseException as error:
                for path in self._saves | self.metrics._ranks.postponed:
                    error.add_note(f"{path} was not written, since the run ended before it could be.")
                raise

    def _left(self, module_is_in: "Loop") -> None:
        self._batches, self._bar, self.batch, self.output = {}, None, None, None
        self.metrics._hold = None
        self._saves.clear()
        self.metrics._ranks.postponed.clear()
        if self.module._toggled and module_is_in is self:
            self.module.untoggle_optimizer(self.module._toggled[0])
        self.module._loop = module_is_in

    def _train(self) -> None:
        tracker, limits = self.tracker, self._limits
        resuming, self._resuming = self._resuming and tracker["train"] != (0, 0, 0), True
        with tracker.in_phase("train"), torch.enable_grad(), _in_mode(self.module, training=True):
            self._start("on_train_start", rollback := Rollback(self, "train"), again=resuming)
            self._finish_pending()
            self._drop_open_epoch("evaluate")  # It was of weights that are about to change.
            while self._feeds["train"].mid_epoch or not (self._stopping or limits.out_of_training(tracker)):
                before = tracker["train"]
                self._epoch("train", rollback)
                self._pause()
                self._finish_pending()
                self._interruptions.whole = True
                mistakes.check_epoch(self, before)
                self._interruptions.whole = False
            self._end("on_train_end", last=True)
        self._resuming = False

    def _run_alone(self, phase: str, batches: Iterable[Any], max_steps: int | None) -> None:
        with (
            self._entered(phase, Limits(max_steps_per_epoch=max_steps), **{phase: batches}),
            (rollback := Rollback(self, phase)).to_the_start(),
        ):
            self._evaluate_or_predict(phase, rollback)

    def _finish_pending(self) -> None:
        if self.tracker.evaluation_pending and self.tracker.entry_point == "fit":
            self._evaluate_or_predict("evaluate", Rollback(self, "evaluate"))
        if self._owes_row:
            self._owes_row = False
            self.tracker._close_epoch("train")

    def _evaluate_or_predict(self, phase: str, rollback: Rollback) -> None:
        tracker, feed = self.tracker, self._feeds[phase]
        self._interruptions.whole = False
        if feed.is_stale(tracker.entry_point):
            self._drop_open_epoch(phase)
        if not self._is_under_way(phase):
            self.metrics._forget(phase)
        tracker._unended = None
        with tracker.in_phase(phase), torch.no_grad(), _in_mode(self.module, training=False):
            self._start(f"{hooks.PREFIXES[phase]}_start", rollback, again=feed.mid_epoch)
            self._epoch(phase, rollback)
            tracker._close_epoch(phase)
            self._end(f"{hooks.PREFIXES[phase]}_end", last=False)

    def _drop_open_epoch(self, phase: str) -> None:
        if self._feeds[phase].mid_epoch:
            self._feeds[phase].close()
            self.tracker._restart_epoch(phase)

    def _is_under_way(self, phase: str) -> bool:
        return self._feeds[phase].mid_epoch or self.tracker[phase].steps_in_epoch > 0

    def _epoch(self, phase: str, rollback: Rollback) -> None:
        tracker, prefix = self.tracker, hooks.PREFIXES[phase]
        if not self._is_under_way(phase):
            self._call(f"{prefix}_epoch_start")
        with rollback.to_the_mark():
            self._steps(phase, rollback)
        self._feeds[phase].close()
        tracker._count_epoch()
        if phase == "train":
            tracker.evaluation_pending |= is_due(tracker.epoch, self._limits.evaluate_every_n_epochs)
            self._owes_row = True  # It follows the evaluation's.
        self.metrics._summarise(phase, "epoch")  # For the hooks to read. They may still add to it.
        self._saves = self.metrics._ranks.postponed | self._saves
        self.metrics._ranks.postponed.clear()
        self._call(f"{prefix}_epoch_end")

    def _steps(self, phase: str, rollback: Rollback) -> None:
        tracker, limits, feed, prefix = self.tracker, self._limits, self._feeds[phase], hooks.PREFIXES[phase]
        # If a hook has swapped in other weights, a checkpoint waits until the last hook has put them back.
        can_pause = not rollback.module_changed()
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
            rollback.mark()
            if (batch := next(batches, feed)) is feed:
                break
            if training or starts:
                rollback.unmark()
            self._step(phase, batch, step, starts, ends)
            if self._bar:
                self._bar.update(self, total)
            if can_pause and (self._saves or self._interruptions.held):
                self._pause()
            if training and tracker.evaluation_pending:
                self._finish_pending()

    def _step(
        self, phase: str, batch: Any, step: Callable[..., Any], starts: list[Any], ends: list[Any]
    ) -> None:
        tracker, self.batch = self.tracker, batch
        with (current := _Step(tracker, batch)):
            for hook in starts:
                hook()
            with Timed(tracker._sections, phase, "forward"):
                self.output = step(batch, tracker._progress[phase].steps_in_epoch)
            current.count()
            self._feeds[phase].taken += 1
            if phase == "train":
                if self.output is not None and not tracker.optimizer_steps:
                    self._returned_a_loss = mistakes.is_a_loss(self.output)
                tracker.evaluation_pending |= is_due(current.number + 1, self._limits.evaluate_every_n_steps)
            elif phase == "predict" and self.output is not None:
                self._predictions.append(self.output)
            for hook in ends:
                hook()
        self.batch = self.output = None

    def _call(self, name: str) -> None:
        for hook in self._hooks[name]:
            hook()

    def _start(self, name: str, rollback: Rollback, *, again: bool) -> None:
        """Their random draws are undone if they fail, or if a run that never stopped would not call them."""
        self._interruptions.whole = False
        if not self._hooks[name]:
            return
        before = randomness.capture()
        try:
            self._call(name)
        except BaseException:
            randomness.restore(before)
            self._interruptions.whole = not rollback.module_changed()
            raise
        if again:
            randomness.restore(before)

    def _end(self, name: str, *, last: bool) -> None:
        """A resumed run calls the `last` hooks again, so a failure in them leaves nothing half done."""
        self.metrics._refusal, self._interruptions.whole = f"{name}, after the last row", last
        try:
            self._call(name)
        finally:
            self.metrics._refusal = None
        self._pause(goes_on=not last)

    def _pause(self, *, goes_on: bool = True) -> None:
        """Where a checkpoint can describe the run: write those asked for, and raise what was held."""
        self._interruptions.whole = True
        while self._saves:
            del self._saves[path := next(iter(self._saves))]
            checkpoint.save(self, path)
        self._interruptions.raise_held()
        self._interruptions.whole = not goes_on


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
