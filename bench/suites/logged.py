"""An empty training step that logs three values, in each loop that is timed, for `truestep bench` and asv."""

import importlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

BATCH, LOSS = torch.zeros(8, 2), torch.tensor(0.75)


def log_three(log: Callable[..., None]) -> None:
    log("loss", LOSS, prog_bar=True)
    log("mean", LOSS, on_step=True, on_epoch=True)
    log("rate", 0.25)


class Batches:
    def __init__(self, count: int) -> None:
        self._count = count

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[Tensor]:
        return (BATCH for _ in range(self._count))


def in_the_loop(steps: int, folder: Path) -> None:
    training: Any = importlib.import_module("truestep.impl.training")

    class Idle(training.Module):  # type: ignore[misc]
        def training_step(self, batch: Tensor, batch_idx: int) -> None:
            log_three(self.log)

    loop = training.Loop(Idle(), metrics_path=folder / "metrics.csv", progress_bar=False)
    loop.train(Batches(steps), max_epochs=1)


def by_hand(steps: int, folder: Path) -> None:
    training = importlib.import_module("truestep.impl.training")
    log = training.MetricLog(tracker := training.PhaseTracker("train"), folder / "metrics.csv")
    with tracker.in_phase("train"):
        for batch in tracker.fetching(Batches(steps)):
            with tracker.in_step(batch), tracker.timed("forward"):
                log_three(log.log)
        tracker.end_epoch()


def under_lightning(steps: int, folder: Path) -> None:
    """With all that Lightning can do without turned off."""
    lightning: Any = importlib.import_module("lightning.pytorch")

    class Idle(lightning.LightningModule):  # type: ignore[misc]
        def __init__(self) -> None:
            super().__init__()
            self.automatic_optimization = False

        def configure_optimizers(self) -> torch.optim.Optimizer:
            return torch.optim.SGD([torch.zeros(1)])

        def training_step(self, batch: Tensor, batch_idx: int) -> None:
            log_three(self.log)

    off = dict.fromkeys(("enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    logger = lightning.loggers.CSVLogger(folder.parent, name="", version=folder.name)
    lightning.Trainer(accelerator="cpu", max_epochs=1, logger=logger, **off).fit(Idle(), Batches(steps))
