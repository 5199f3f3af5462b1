"""Training runs from one seed, which take turns so that a noisy machine slows them all alike."""

import inspect
import itertools
import random
import statistics
import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from truestep.bench.converge import model
from truestep.impl.errors import KernelUnavailable
from truestep.impl.training import Loop, Module
from truestep.verify.core.build import Build

TURN = 10
"""Training steps, after which a run evaluates one batch and the next run has its turn."""


class _Task(Module):
    def __init__(self, build: Build, seed: int, stretch: float) -> None:
        super().__init__()
        torch.manual_seed(seed)
        self.model, self._build, self._stretch = model.CharacterModel(), build, stretch
        self.losses: list[Tensor] = []

    def configure_optimizers(self) -> Any:
        try:
            optimizer = self._build(list(self.parameters()))
        except ValueError:  # As Muon does for all but matrices.
            optimizer = self._build([x for x in self.parameters() if x.dim() == 2])
        closure = inspect.signature(optimizer.step).parameters.get("closure")
        self._needs_closure = closure is not None and closure.default is closure.empty
        return optimizer

    def training_step(self, batch: Tensor, batch_idx: int) -> None:
        losses = []

        def closure() -> Tensor:
            self.zero_grad()
            self.manual_backward(loss := self.model(batch))
            losses.append(loss.detach())
            if self._stretch > 0:
                self._underflow()
            return loss  # type: ignore[no-any-return]

        before = [x.detach().clone() for x in self.parameters()] if self._stretch else []
        if self._needs_closure:
            self.optimizers().step(closure)
        else:
            closure()
            self.optimizers().step()
        self.losses.append(losses[0])
        self._disturb(before)

    def validation_step(self, batch: Tensor, batch_idx: int) -> None:
        self.log("held-out loss", self.model(batch))

    def _underflow(self) -> None:
        """Lose the gradients whose squares and products float32 cannot hold, as a correct step may."""
        for grad in (x.grad for x in self.parameters() if x.grad is not None):
            grad.masked_fill_(grad.abs() < torch.finfo(grad.dtype).tiny ** 0.5, 0)

    @torch.no_grad()
    def _disturb(self, before: list[Tensor]) -> None:
        """Stretch the step just taken, and round its result outward, as a decay factor in float32 may."""
        for parameter, old in zip(self.parameters(), before, strict=False):
            rounding = torch.empty_like(old).uniform_().mul_(old).mul_(torch.finfo(old.dtype).eps)
            parameter.add_(rounding.add_(parameter - old, alpha=self._stretch))


class Trainer:
    """One training run. A `stretch` lengthens every step by that share, and gives it its own random draws."""

    def __init__(self, build: Build, device: str, seed: int, stretch: float = 0.0) -> None:
        self._task = _Task(build, seed, stretch).to(device)
        self._loop, self._seed = Loop(self._task, progress_bar=False), hash((seed, stretch)) % 2**62
        self._batches = model.batches(seed, device)
        self._held_out = [next(model.batches(seed, device, held_out=True))]
        self._totals: list[dict[str, dict[str, float]]] = []
        self.error: str | None = None
        with torch.no_grad():
            self.held_out_losses = [self._task.model(self._held_out[0]).item()]

    @property
    def losses(self) -> list[float]:
        return [loss.item() for loss in self._task.losses]

    def seconds(self) -> dict[str, float]:
        """For a training step, by section, with its share of the evaluations. The first turn is a warm-up."""
        totals = [x["train"] | {"evaluate": sum(x["evaluate"].values())} for x in self._totals]
        turns = list(itertools.pairwise(totals))
        return {key: statistics.median(new[key] - old[key] for old, new in turns) / TURN for key in totals[0]}

    def take_turn(self) -> None:
        if self.error:
            return
        torch.manual_seed(self._seed + (turn := len(self._totals)))
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "The metric")
                self._loop.fit(
                    self._batches, self._held_out, max_epochs=turn + 1, max_train_steps_per_epoch=TURN
                )
        except KernelUnavailable:
            raise
        except Exception as error:
            cause = str(error).strip().partition("\n")[0].removesuffix(".")
            self.error = f"it raised {type(error).__name__} at step {len(self._task.losses)}: {cause}"
            return
        self.held_out_losses.append(self._loop.metrics.latest["held-out loss"])
        self._totals.append(self._loop.tracker.timings())


def train(runs: Sequence[Trainer], steps: int, seed: int) -> None:
    order, shuffler = list(runs), random.Random(seed)
    for _ in range(steps // TURN):
        shuffler.shuffle(order)
        for run in order:
            run.take_turn()
