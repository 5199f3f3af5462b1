"""The tracker's counters and timings under Lightning. This needs the `lightning` extra."""

import contextlib
from typing import Any

from truestep.impl.training.tracker import PhaseTracker

try:
    from lightning.pytorch import Callback, LightningModule, Trainer
except ImportError as error:
    raise ImportError(
        "PhaseCallback needs Lightning. Install truestep with its `lightning` extra."
    ) from error

_ENTRY_POINTS = {"fit": "fit", "validate": "evaluate", "test": "evaluate", "predict": "predict"}


class PhaseCallback(Callback):
    """Keeps `tracker` up to date, and saves it in Lightning's checkpoints. Sanity checks are not counted.

    Lightning has no hook around fetching, so "data" is all the time between two batches, with its own.
    """

    def __init__(self) -> None:
        self.tracker = PhaseTracker()
        self._phases: list[contextlib.ExitStack] = []
        self._inner, self._backward = contextlib.ExitStack(), contextlib.ExitStack()
        """The step in progress, or else the wait for the next one, and the backward pass in progress."""

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self.tracker.entry_point = _ENTRY_POINTS[stage]
        self.tracker._time_on(trainer.strategy.root_device)

    def state_dict(self) -> dict[str, Any]:
        return self.tracker.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.tracker.load_state_dict(state_dict)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        phase = self._enter("train")
        for optimizer in trainer.optimizers:
            phase.callback(self.tracker.watch(optimizer))
        # The checkpoint may have been saved before its epoch's end, or without this callback.
        while self.tracker.epoch < trainer.current_epoch:
            self.tracker.end_epoch()

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not trainer.sanity_checking:
            self._enter("evaluate")

    def on_predict_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._enter("predict")

    def on_before_backward(self, *_: Any) -> None:
        if self._phases:
            self._backward.enter_context(self.tracker.timed("backward"))

    def on_after_backward(self, *_: Any) -> None:
        self._backward.close()

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._backward.close()
        self._inner.__exit__(type(exception), exception, exception.__traceback__)
        while self._phases:
            self._phases.pop().close()

    def _enter(self, phase: str) -> contextlib.ExitStack:
        self._inner.close()
        self.tracker._restart_epoch("evaluate")  # Lightning starts one that was cut short anew.
        self._phases.append(stack := contextlib.ExitStack())
        stack.enter_context(self.tracker.in_phase(phase))
        return stack

    def _leave(self, *_: Any, **__: Any) -> None:
        self._inner.close()
        if self._phases:
            self._phases.pop().close()
        self._wait()

    def _wait(self, *_: Any, **__: Any) -> None:
        self._inner.close()
        if self._phases:
            self._inner.enter_context(self.tracker.timed("data"))

    def _start_step(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, *_: Any, **__: Any
    ) -> None:
        self._inner.close()
        if self._phases:
            self._inner.enter_context(self.tracker.in_step(batch))
            self._inner.enter_context(self.tracker.timed("forward"))

    def _end_epoch(self, *_: Any, **__: Any) -> None:
        self._inner.close()
        if self._phases:
            self.tracker.end_epoch()

    on_test_start = on_validation_start
    on_train_epoch_start = on_validation_epoch_start = on_test_epoch_start = on_predict_epoch_start = _wait
    on_train_batch_start = on_validation_batch_start = _start_step
    on_test_batch_start = on_predict_batch_start = _start_step
    on_train_batch_end = on_validation_batch_end = on_test_batch_end = on_predict_batch_end = _wait
    on_train_epoch_end = on_validation_epoch_end = on_test_epoch_end = on_predict_epoch_end = _end_epoch
    on_train_end = on_validation_end = on_test_end = on_predict_end = _leave
