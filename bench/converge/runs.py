"""Training runs from one seed, which take turns so that a noisy machine slows them all alike."""

import inspect
import itertools
import random
import statistics
import warnings
from collections.abc import Iterable, Sequence
from typing import Any, Literal, TypeAlias

import torch
from torch import Tensor

from truestep.bench.converge import model
from truestep.bench.converge.formats import Formats
from truestep.impl.errors import KernelUnavailable
from truestep.impl.training import Loop, Module
from truestep.verify.core.build import Build

TURN = 10
"""Training steps, after which a run evaluates one batch and the next run has its turn."""

Held: TypeAlias = Literal["in float32", "with their noise", "in the formats"]
"""How a run keeps its weights and state, in a comparison of storage formats."""


class _Task(Module):
    def __init__(self, build: Build, seed: int, stretch: float, formats: Formats, held: Held) -> None:
        super().__init__()
        torch.manual_seed(seed)
        self.model, self._build, self._stretch = model.CharacterModel(), build, stretch
        self._formats, self._held = formats, held
        self.losses: list[Tensor] = []
        for parameter in self.parameters():
            parameter.data = formats.rounded(parameter.data)

    def configure_optimizers(self) -> Any:
        self._weights: list[Tensor] = list(self.parameters())
        """The optimizer's. If they are not the model's own, the model gets them in bfloat16."""
        # Kahan's sum stands in for float32 master weights, so its reference has those.
        is_reference = self._held == "in float32" and self._formats.rounding != "kahan"
        self._copied = self._formats.half_weights and not is_reference
        if self._copied:
            dtype = torch.bfloat16 if self._held == "in the formats" else torch.float32
            self._weights = [x.detach().to(dtype, copy=True).requires_grad_() for x in self._weights]
        try:
            optimizer = self._build(self._weights)
        except ValueError:  # As Muon does for all but matrices.
            optimizer = self._build([x for x in self._weights if x.dim() == 2])
        self._has_modes = all(callable(getattr(optimizer, name, None)) for name in ("train", "eval"))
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
            for weight, parameter in self._copies():
                weight.grad = self._formats.rounded(parameter.grad).to(weight.dtype)
            return loss  # type: ignore[no-any-return]

        before = [x.detach().clone() for x in self._weights] if self._stretch else []
        if self._needs_closure:
            self.optimizers().step(closure)
        else:
            closure()
            self.optimizers().step()
        self.losses.append(losses[0])
        self._disturb(before)
        if self._held == "with their noise":
            self._formats.imitate(self._weights, self.optimizers().state)
        self._update_model()

    def validation_step(self, batch: Tensor, batch_idx: int) -> None:
        self._set_mode("eval")
        self.log("held-out loss", self.model(batch))
        self._set_mode("train")

    def _set_mode(self, mode: str) -> None:
        """A schedule-free optimizer's trained model is in the parameters only after `eval()`."""
        if self._has_modes:
            getattr(self.optimizers(), mode)()
            self._update_model()

    def _copies(self) -> Iterable[tuple[Tensor, Any]]:
        return zip(self._weights, self.parameters(), strict=True) if self._copied else ()

    @torch.no_grad()
    def _update_model(self) -> None:
        for weight, parameter in self._copies():
            parameter.copy_(weight.bfloat16())

    def _underflow(self) -> None:
        """Lose the gradients whose squares and products float32 cannot hold, as a correct step may."""
        for grad in (x.grad for x in self.parameters() if x.grad is not None):
            grad.masked_fill_(grad.abs() < torch.finfo(grad.dtype).tiny ** 0.5, 0)

    @torch.no_grad()
    def _disturb(self, before: list[Tensor]) -> None:
        """Stretch the step just taken, and round its result outward, as a decay factor in float32 may."""
        for parameter, old in zip(self._weights, before, strict=False):
            rounding = torch.empty_like(old).uniform_().mul_(old).mul_(torch.finfo(old.dtype).eps)
            parameter.add_(rounding.add_(parameter - old, alpha=self._stretch))


class Trainer:
    """One training run. A `stretch` lengthens every step by that share, and gives it its own random draws."""

    def __init__(
        self,
        build: Build,
        device: str,
        seed: int,
        stretch: float = 0.0,
        formats: Formats | None = None,
        held: Held = "in float32",
    ) -> None:
        self._task = _Task(build, seed, stretch, formats or Formats(), held).to(device)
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
