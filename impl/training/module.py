"""The base class of what the loop trains."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn
from torch.optim import Optimizer

from truestep.impl import arguments

if TYPE_CHECKING:
    from truestep.impl.training.loop import Loop


class Module(nn.Module):
    """Define `configure_optimizers()`, and `training_step`, `validation_step` or `predict_step`.

    Each step takes `(batch, batch_idx)`. The training step zeroes gradients and steps optimizers itself.
    """

    _loop: "Loop | None" = None
    _toggled: tuple[Optimizer, list[Tensor]] | None = None

    @property
    def loop(self) -> "Loop":
        if self._loop is None:
            raise RuntimeError(f"This {type(self).__name__} is in no loop. Make one with Loop(module).")
        return self._loop

    def configure_optimizers(self) -> Any:
        """An optimizer, a list of them, or that list and a list of schedulers."""
        return []

    def optimizers(self) -> Any:
        """The optimizer itself, or a list if there are several. Every call of its `step` is counted."""
        found = self.loop.optimizers
        return found[0] if len(found) == 1 else list(found)

    def lr_schedulers(self) -> Any:
        """The scheduler, a list if there are several, or None. The loop saves them, and never steps them."""
        found = self.loop.schedulers
        return found[0] if len(found) == 1 else list(found) or None

    def manual_backward(self, loss: Tensor, *args: Any, **kwargs: Any) -> None:
        with self.loop.tracker.timed("backward"):
            loss.backward(*args, **kwargs)

    def toggle_optimizer(self, optimizer: Optimizer) -> None:
        """Freeze the parameters that only other optimizers have, until `untoggle_optimizer`."""
        if optimizer not in self.loop.optimizers:
            raise ValueError("Only an optimizer from configure_optimizers can be toggled.")
        if self._toggled:
            raise RuntimeError("An optimizer is toggled already. Call untoggle_optimizer first.")
        own = set(parameters_of(optimizer))
        others = (x for other in self.loop.optimizers for x in parameters_of(other))
        self._toggled = optimizer, [x for x in others if x.requires_grad and x not in own]
        for parameter in self._toggled[1]:
            parameter.requires_grad_(False)

    def untoggle_optimizer(self, optimizer: Optimizer) -> None:
        if self._toggled is None or self._toggled[0] is not optimizer:
            raise RuntimeError("That optimizer is not toggled.")
        for parameter in self._toggled[1]:
            parameter.requires_grad_(True)
        self._toggled = None

    @contextlib.contextmanager
    def toggled_optimizer(self, optimizer: Optimizer) -> Iterator[None]:
        self.toggle_optimizer(optimizer)
        try:
            yield
        finally:
            self.untoggle_optimizer(optimizer)

    def clip_gradients(
        self, optimizer: Optimizer, gradient_clip_val: float, gradient_clip_algorithm: str = "norm"
    ) -> None:
        """Clip that optimizer's gradients, by their joint "norm" or each by "value"."""
        arguments.one_of("gradient_clip_algorithm", gradient_clip_algorithm, ("norm", "value"))
        if not gradient_clip_val > 0:
            raise ValueError(f"gradient_clip_val must be above 0, not {gradient_clip_val}.")
        clip = nn.utils.clip_grad_norm_ if gradient_clip_algorithm == "norm" else nn.utils.clip_grad_value_
        if parameters := [x for x in parameters_of(optimizer) if x.grad is not None]:
            with self.loop.tracker.timed("optimizer"):
                clip(parameters, gradient_clip_val)

    def log(self, name: str, value: Any, **settings: Any) -> None:
        """As `MetricLog.log`."""
        self.loop.metrics.log(name, value, **settings)

    def log_dict(self, values: Mapping[str, Any], **settings: Any) -> None:
        for name, value in values.items():
            self.log(name, value, **settings)

    def __getstate__(self) -> dict[str, Any]:
        """A copy, such as one for a moving average, is in no loop."""
        state = super().__getstate__()  # type: ignore[no-untyped-call]
        return {key: x for key, x in state.items() if key not in ("_loop", "_toggled")}


def configured(module: Module) -> tuple[list[Optimizer], list[Any]]:
    """The optimizers and the schedulers."""
    given = module.configure_optimizers()
    parts = list(given) if isinstance(given, list | tuple) else [] if given is None else [given]
    paired = len(parts) == 2 and all(isinstance(x, list | tuple) for x in parts)
    optimizers, schedulers = map(list, parts) if paired else (parts, [])
    if not all(isinstance(x, Optimizer) for x in optimizers) or not all(
        hasattr(x, "state_dict") and hasattr(x, "load_state_dict") for x in schedulers
    ):
        raise TypeError(
            "configure_optimizers must return an optimizer, a list of them, or that list and a list of "
            f"schedulers, and not {given!r:.60}."
        )
    return optimizers, schedulers


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [x for group in optimizer.param_groups for x in group["params"]]
