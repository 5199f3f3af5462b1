"""The callbacks that come with the loop."""

import os
import tempfile
import time
from pathlib import Path
from typing import TYPE_CHECKING

from rich import progress
from rich.console import Console

from truestep.impl import files
from truestep.impl.training import checkpoint, validation
from truestep.impl.training.limits import is_due

if TYPE_CHECKING:
    from truestep.impl.training.loop import Loop


class Checkpoint:
    """Saves to `path` after every n-th training step or epoch, and when training ends."""

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        every_n_steps: int | None = None,
        every_n_epochs: int | None = 1,
    ) -> None:
        self.path = Path(path)
        self._steps = validation.limit("every_n_steps", every_n_steps)
        self._epochs = validation.limit("every_n_epochs", every_n_epochs)

    def on_train_start(self, loop: "Loop") -> None:
        """Refuses now what the first save would."""
        if self.path.is_dir():
            raise IsADirectoryError(f"{self.path} is a folder. Name a file, such as {self.path / 'last.pt'}.")
        if (rows := loop.metrics._file) and rows.path.resolve() == self.path.resolve():
            raise ValueError(f"{self.path} is also the metrics_path. Give the checkpoint a file of its own.")
        checkpoint.check(loop)
        if loop.metrics._ranks.own == 0:
            folder = self.path.resolve().parent
            with files.naming(self.path):
                folder.mkdir(parents=True, exist_ok=True)
                tempfile.TemporaryFile(dir=folder).close()
        loop.metrics._shared.add(("train", "epoch"))  # A rank with fewer batches must wait for the saves.

    def on_train_step_end(self, loop: "Loop") -> None:
        if is_due(loop.tracker.step + loop.metrics._ranks.steps_behind, self._steps):
            loop.save(self.path)

    def on_train_epoch_end(self, loop: "Loop") -> None:
        if is_due(loop.tracker.epoch, self._epochs):
            loop.save(self.path)

    def on_train_end(self, loop: "Loop") -> None:
        loop.save(self.path)


class ProgressBar:
    """One line for the active phase, redrawn ten times a second at most."""

    def __init__(self, console: Console) -> None:
        columns = (
            progress.TextColumn("{task.description}", markup=False),
            progress.BarColumn(20),
            progress.MofNCompleteColumn(),
            progress.TimeElapsedColumn(),
            progress.TextColumn("{task.fields[metrics]}", markup=False),
        )
        self._bar = progress.Progress(*columns, console=console, auto_refresh=False, redirect_stdout=False)
        self._task: progress.TaskID | None = None
        self._showing, self._drawn = "", 0.0

    def __enter__(self) -> None:
        self._bar.start()

    def __exit__(self, *_: object) -> None:
        self._bar.stop()

    def update(self, loop: "Loop", total: int | None) -> None:
        tracker, phase = loop.tracker, str(loop.tracker.active_phase)
        title, done = f"{phase}, epoch {tracker.epoch}", tracker[phase].steps_in_epoch
        if title != self._showing or self._task is None:
            if self._task is not None:
                self._bar.remove_task(self._task)
            self._task, self._showing = self._bar.add_task(title, total=total, metrics=""), title
        elif time.monotonic() - self._drawn < 0.1 and done != total:
            return
        metrics = "  ".join(f"{name}={value:.4g}" for name, value in loop.metrics.shown.items())
        self._bar.update(self._task, completed=done, metrics=metrics, refresh=True)
        self._drawn = time.monotonic()
