"""Where a deferred module keeps its gradient between backward and the step: in `trainable.grad`.

That is where `GradScaler`, `clip_grad_norm_` and `zero_grad` look. The parameter stays empty, so the
gradient is kept in Python, hidden from autograd and DistributedDataParallel, which want equal shapes.
"""

import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

from truestep.impl.embedding.gradients import RowGradient
from truestep.impl.embedding.untraced import untraced
from truestep.impl.errors import StepRefused


@dataclass(frozen=True)
class _Origin:
    rows: Tensor
    size: int
    """The number of values."""
    exchanged: bool
    """Whether all ranks have these rows."""
    all_zero: bool
    """Whether backward left it so. If it has become zero since, it has been cleared."""

    def same_rows(self, other: "_Origin") -> bool:
        return self.rows is other.rows or torch.equal(self.rows, other.rows.to(self.rows.device))


class RowValues(Tensor):
    """The gradients of some rows, end to end. It refuses arithmetic with those of other rows."""

    origin: _Origin

    @classmethod
    @untraced
    def __torch_function__(
        cls,
        func: Callable[..., Any],
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        arguments = (*args, *kwargs.values())
        origins = [x.origin for x in arguments if isinstance(x, RowValues)]
        lists = [x for x in arguments if isinstance(x, list | tuple)]
        listed = [x.origin for x in itertools.chain(*lists) if isinstance(x, RowValues)]
        if not all(origins[0].same_rows(other) for other in origins[1:]):
            raise StepRefused(
                "These gradients of embedding tables hold different rows, so they cannot be combined element "
                "by element. To add them, call backward twice without zero_grad."
            )
        collective = (getattr(func, "__module__", None) or "").startswith("torch.distributed")
        if collective and not all(origin.exchanged for origin in origins + listed):
            raise StepRefused(
                "The gradient of embedding tables holds different rows on each rank, so it cannot be reduced "
                "element by element. Wrap the model in DistributedDataParallel, which exchanges it."
            )
        with torch._C.DisableTorchFunctionSubclass():
            result = func(*args, **kwargs)
        if origins and type(result) is Tensor and result.shape == (max(origins[0].size, 1),):
            return _tagged(result, origins[0])
        if listed and type(result) is Tensor and result.dim() == 1:  # Concatenated, as for an all-reduce.
            rows, exchanged = torch.cat([x.rows for x in listed]), all(x.exchanged for x in listed)
            return _tagged(result, _Origin(rows, len(result), exchanged, all_zero=False))
        return result

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self.clone()


class DeferredParameter(nn.Parameter):
    """A deferred module's `trainable`. As with any parameter, a copy or a pickle has no gradient."""

    _gradient: RowValues | None = None

    @property
    @untraced
    def grad(self) -> Tensor | None:
        return self._gradient

    @grad.setter
    @untraced
    def grad(self, value: Tensor | None) -> None:
        if value is not None and value.shape == self.shape:  # Cleared with `torch.zeros_like(parameter)`.
            value = None
        if value is not None and not isinstance(value, RowValues):
            if self._gradient is None or value.shape != self._gradient.shape:
                raise StepRefused(
                    "The gradient of embedding tables holds only the rows that backward found. Change it in "
                    "place, or set it to None or to a tensor computed from it."
                )
            value = _tagged(value, self._gradient.origin)
        self._gradient = value

    @grad.deleter
    def grad(self) -> None:
        self._gradient = None

    @property
    def exchanged(self) -> bool:
        return self._gradient is not None and self._gradient.origin.exchanged

    def keep(self, gradient: RowGradient, *, exchanged: bool) -> None:
        rows, values = gradient
        origin = _Origin(rows, len(values), exchanged, _all_zero(values))
        # `clip_grad_norm_` cannot take the infinity norm of nothing.
        self._gradient = _tagged(values if len(values) else values.new_zeros(1), origin)

    def kept(self, device: torch.device, dtype: torch.dtype) -> RowGradient | None:
        """The gradient as its users have left it."""
        if self._gradient is None:
            return None
        origin, values = self._gradient.origin, self._gradient.as_subclass(Tensor).detach()
        if values.shape != (max(origin.size, 1),):
            raise StepRefused(
                "The gradient of embedding tables was resized. Call zero_grad and backward again."
            )
        if not origin.all_zero and _all_zero(values):  # As `Module.zero_grad(set_to_none=False)` leaves it.
            return None
        values = values[: origin.size].to(device, dtype).contiguous()
        return RowGradient(origin.rows.to(device), values)

    def gradient_state(self) -> dict[str, Any] | None:
        """The gradient as plain data, for the checkpoint of a `Loop`. Its values mean nothing alone."""
        if self._gradient is None:
            return None
        origin, values = self._gradient.origin, self._gradient.as_subclass(Tensor).detach()
        return {**vars(origin), "rows": origin.rows.cpu(), "values": values.cpu()}

    def load_gradient_state(self, state: Mapping[str, Any]) -> None:
        origin = _Origin(state["rows"].to(self.device), state["size"], state["exchanged"], state["all_zero"])
        self._gradient = _tagged(state["values"].to(self.device), origin)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return DeferredParameter, (self.data, self.requires_grad)


def _tagged(values: Tensor, origin: _Origin) -> RowValues:
    # `as_subclass` would make a view, whose `_base` would be tagged in turn, without end.
    tagged = Tensor._make_subclass(RowValues, values)
    tagged.origin = origin
    return tagged


def _all_zero(values: Tensor) -> bool:
    """A gradient nearly always shows in its first few values that it is not."""
    return not (values[:256].any() or values.any())


@functools.cache
def register_with_torch() -> None:
    """Once there is an `EmbeddingOptimizer`. As with torch's optimizers, the first imports the compiler."""
    from torch._dynamo import config

    # The compiler would read the `.grad` that autograd knows, which is always None.
    config.nontraceable_tensor_subclasses.update({DeferredParameter, RowValues})
    register_optimizer_step_pre_hook(_refuse_other_optimizer)


def _refuse_other_optimizer(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    """It could not step the tables, but it would unscale and clear their gradient."""
    if getattr(optimizer, "_steps_tables", False):
        return
    for group in optimizer.param_groups:
        if DeferredParameter in map(type, group["params"]):
            raise StepRefused(
                f"This {type(optimizer).__name__} holds `trainable`, the parameter of a deferred "
                "TableBatchedEmbedding, which only an EmbeddingOptimizer can step. Use "
                "EmbeddingOptimizer(model, optimizer) in its place, or leave that parameter out."
            )
