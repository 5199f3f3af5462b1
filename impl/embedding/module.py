"""The module that users hold, and its node in autograd."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NoReturn, Self

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from truestep.impl.arguments import one_of
from truestep.impl.compiler import rounding
from truestep.impl.embedding import checkpoint, fused_cpu, fused_triton, lookups, pages, reference
from truestep.impl.embedding import settings as checked
from truestep.impl.embedding.backend import Backend, Update, Work
from truestep.impl.embedding.rules import ROW_STATE
from truestep.impl.errors import StepRefused
from truestep.impl.optim.choice import choose_backend
from truestep.impl.optim.options import SCHEDULER_ROUNDING
from truestep.impl.tensors import COMPUTE_DTYPE

_BACKENDS: Mapping[str, Backend] = {
    "reference": reference,
    "fused-cpu": fused_cpu,
    "fused-triton": fused_triton,
}


class TableBatchedEmbedding(nn.Module):
    """Many embedding tables with FBGEMM's input layout. `backward` updates the rows that were looked up.

    The tables are buffers, so they get no `.grad` and no other optimizer sees them. docs/embedding.md
    describes every argument.
    """

    _interpret_triton = False

    def __init__(
        self,
        tables: Iterable[tuple[int, int]],
        optimizer: str = "sgd",
        lr: float = 0.01,
        eps: float = 1e-8,
        pooling: str = "sum",
        fused: bool = True,
        *,
        feature_table_map: Iterable[int] | None = None,
        weight_decay: float = 0.0,
        weight_decay_mode: str = "l2",
        max_norm: float | None = None,
        max_gradient: float | None = None,
        stochastic_rounding: bool = True,
        seed: int = 0,
        bad_indices: str = "raise",
        dtype: torch.dtype = torch.float32,
        output_dtype: torch.dtype | None = None,
        device: torch.device | str | None = None,
    ) -> None:
        super().__init__()
        shapes = checked.table_shapes(tables)
        features = range(len(shapes)) if feature_table_map is None else feature_table_map
        self._settings = checked.Settings(
            shapes,
            tuple(checked.int64(f"feature_table_map[{f}]", table, 0) for f, table in enumerate(features)),
            optimizer,
            "none" if pooling is None else pooling,
            checked.amount("eps", eps),
            checked.amount("weight_decay", weight_decay),
            weight_decay_mode,
            checked.limit("max_norm", max_norm),
            checked.limit("max_gradient", max_gradient),
            stochastic_rounding,
            bad_indices,
        )
        one_of("dtype", dtype, checked.DTYPES)
        one_of("output_dtype", output_dtype, (None, *checked.DTYPES))
        one_of("fused", fused, (True, False))
        self._output_dtype, self._fused = output_dtype, fused
        self._progress = checkpoint.Progress(0.0, checked.int64("seed", seed, 0), 0)
        self.lr = lr
        self.skipped_indices = 0
        """How many bad indices have been skipped. It may be set back to 0."""

        # Autograd runs a backward pass only for something that wants a gradient. This never gets one.
        self.trainable = nn.Parameter(torch.empty(0, dtype=dtype, device=device))
        self._weight_shapes = {f"weight_{table}": shape for table, shape in enumerate(shapes)}
        self._state_shapes = {
            f"{key}_{table}": shape[:1] if key == ROW_STATE else shape
            for key in self._settings.program.state_keys
            for table, shape in enumerate(shapes)
        }
        for name, shape in {**self._weight_shapes, **self._state_shapes}.items():
            kind = dtype if name in self._weight_shapes else COMPUTE_DTYPE[dtype]
            self.register_buffer(name, pages.prefer_huge(torch.empty(shape, dtype=kind, device=device)))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Draw the weights uniformly from ±0.01, as FBGEMM does, and set the state to zero."""
        for tensor in self.weights:
            tensor.uniform_(-0.01, 0.01)
        for tensor in self.state:
            tensor.zero_()

    @property
    def weights(self) -> list[Tensor]:
        """Each table, of shape (rows, dim). Write into them to set them."""
        return _Tables(getattr(self, name) for name in self._weight_shapes)

    @property
    def state(self) -> list[Tensor]:
        """Each table's sum of squares: shaped like it for Adagrad, (rows,) if row-wise, and none for SGD."""
        return _Tables(getattr(self, name) for name in self._state_shapes)

    @property
    def lr(self) -> float:
        """The learning rate of the next update. It may be set at any time."""
        return self._progress.lr

    @lr.setter
    def lr(self, value: float) -> None:
        self._progress = self._progress._replace(lr=checked.amount("lr", value, slack=SCHEDULER_ROUNDING))

    @property
    def backend(self) -> str:
        """One of "reference", "fused-cpu" and "fused-triton"."""
        if not self._fused:
            return "reference"
        if self._interpret_triton:
            return "fused-triton"
        try:
            return choose_backend([self.weight_0.device], fused=True).name  # type: ignore[list-item]
        except StepRefused:
            device = self.weight_0.device
            raise StepRefused(
                f"There are no kernels for {device}. Move the module, or pass fused=False."
            ) from None

    def forward(
        self,
        indices: Tensor,
        offsets: Tensor,
        per_sample_weights: Tensor | None = None,
        feature_requires_grad: Sequence[bool] | Tensor | None = None,
        batch_size_per_feature_per_rank: Sequence[Sequence[int]] | None = None,
    ) -> Tensor:
        call = _look_up_eagerly if torch.compiler.is_compiling() else _look_up
        return call(
            self, indices, offsets, per_sample_weights, feature_requires_grad, batch_size_per_feature_per_rank
        )

    def extra_repr(self) -> str:
        found = self._settings
        return (
            f"{list(found.tables)}, optimizer={found.optimizer!r}, lr={self.lr:g}, pooling={found.pooling!r}"
        )

    def _tensors(self) -> tuple[list[Tensor], list[Tensor]]:
        """The weights and state, as kernels assume them. A user may have swapped one, or its `.data`."""
        first: Any = self._buffers["weight_0"]
        one_of("The dtype of table 0", first.dtype, checked.DTYPES)
        found: tuple[list[Tensor], list[Tensor]] = ([], [])
        for tensors, shapes, dtype in (
            (found[0], self._weight_shapes, first.dtype),
            (found[1], self._state_shapes, COMPUTE_DTYPE[first.dtype]),
        ):
            for name, shape in shapes.items():
                x: Any = self._buffers[name]
                alike = (x.shape, x.dtype, x.device, x.layout) == (shape, dtype, first.device, torch.strided)
                if not (alike and x.is_contiguous() and x.untyped_storage().nbytes() >= x.nbytes):
                    raise StepRefused(
                        f"{name} must be contiguous {dtype} of shape {shape} on {first.device}, but was "
                        f"replaced by {x.dtype} of shape {tuple(x.shape)} on {x.device}. Set it with copy_."
                    )
                tensors.append(x)
        return found

    def _next_update(self, dtype: torch.dtype) -> Update:
        (lr, seed, updates), found = self._progress, self._settings
        stochastic = found.stochastic_rounding and dtype != COMPUTE_DTYPE[dtype]
        return Update(
            found.scalars(lr), rounding.table_keys(seed, updates, len(found.tables)) if stochastic else None
        )

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """What `.to()` and `.half()` call. The state moves with the tables, and keeps its precision."""
        first = self.weights[0]
        like = fn(first.new_empty(0))
        one_of("The tables' dtype", like.dtype, checked.DTYPES)
        state, wide = {id(tensor) for tensor in self.state}, COMPUTE_DTYPE[like.dtype]

        def convert(tensor: Tensor) -> Tensor:
            narrowed = id(tensor) in state and fn(tensor.new_empty(0)).dtype != wide
            new = tensor.to(like.device, wide) if narrowed else fn(tensor)
            return new if new is tensor else pages.prefer_huge(new, filled=True)

        super()._apply(convert, recurse)  # type: ignore[no-untyped-call]
        return self

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        destination |= {prefix + key: value for key, value in self._entries().items()}

    def _entries(self) -> dict[str, Tensor]:
        tables = {name: getattr(self, name).detach() for name in (*self._weight_shapes, *self._state_shapes)}
        return tables | checkpoint.entries(self._progress)

    def _load_from_state_dict(
        self,
        state_dict: Mapping[str, Any],
        prefix: str,
        local_metadata: Mapping[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        """Unlike torch's, this loads nothing from a checkpoint of other shapes."""
        saved = {key.removeprefix(prefix): x for key, x in state_dict.items() if key.startswith(prefix)}
        own = self._entries()
        if problems := checkpoint.problems(saved, own, prefix):
            error_msgs += problems
            return
        missing_keys += [prefix + key for key in own if key not in saved]
        unexpected_keys += [prefix + key for key in saved if key not in own]
        for name in own.keys() & saved.keys() - {*checkpoint.KEYS}:
            if local_metadata.get("assign_to_params_buffers"):
                setattr(self, name, saved[name].detach().contiguous())
            else:
                own[name].copy_(saved[name].detach())
        given = {key: saved[key].item() for key in checkpoint.Progress._fields if key in saved}
        self._progress = self._progress._replace(**given)


class _Tables(list[Tensor]):
    def __setitem__(self, *_: Any) -> NoReturn:
        raise TypeError(
            "Replacing an item of this list would not reach the module. Write table.copy_(values)."
        )


def _look_up(module: TableBatchedEmbedding, *inputs: Any) -> Tensor:
    weights, state = module._tensors()
    dtype = weights[0].dtype
    batch, sample_weights = lookups.prepare(module._settings, weights[0].device, *inputs)
    if sample_weights is not None:
        sample_weights = sample_weights.to(
            COMPUTE_DTYPE[dtype], copy=True, memory_format=torch.contiguous_format
        )
    work = Work(module._settings, weights, state, batch, sample_weights)
    output: Tensor = _Lookup.apply(module.trainable, sample_weights, module, work)  # type: ignore[no-untyped-call]
    module.skipped_indices += batch.skipped
    return output.to(module._output_dtype or dtype)


# Unlike torch.compiler.disable, this imports the compiler only when it is called.
_look_up_eagerly = torch._disable_dynamo(_look_up)  # type: ignore[attr-defined]


class _Lookup(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, trainable: Tensor, sample_weights: Any, module: TableBatchedEmbedding, work: Work
    ) -> Tensor:
        ctx.module, ctx.work, ctx.placed = module, work, (work.dtype, work.device)
        return _BACKENDS[module.backend].forward(work)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor | None, None, None]:
        module: TableBatchedEmbedding = ctx.module
        weights, state = module._tensors()
        work = dataclasses.replace(ctx.work, weights=weights, state=state)
        if (work.dtype, work.device) != ctx.placed:
            raise StepRefused("The tables were moved or converted between forward and backward.")
        update = module._next_update(work.dtype) if ctx.needs_input_grad[0] else None
        sample_grad = work.empty(len(work.lookups.indices)) if ctx.needs_input_grad[1] else None
        _BACKENDS[module.backend].backward(
            work, grad.to_dense().resolve_neg().contiguous(), update, sample_grad
        )
        if update:
            module._progress = module._progress._replace(updates=module._progress.updates + 1)
            torch.autograd.graph.increment_version([*weights, *state])
        return None, sample_grad, None, None
