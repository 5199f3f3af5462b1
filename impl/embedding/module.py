"""The module that users hold."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NoReturn, Self

import torch
from torch import Tensor, nn

from truestep.impl.arguments import one_of
from truestep.impl.compiler import rounding
from truestep.impl.embedding import (
    checkpoint,
    fused_cpu,
    fused_triton,
    gradients,
    node,
    pages,
    reference,
    scaling,
)
from truestep.impl.embedding import settings as checked
from truestep.impl.embedding.backend import Backend, Tables, Update
from truestep.impl.embedding.deferred import DeferredParameter
from truestep.impl.embedding.gradients import OutputGradient, RowGradient
from truestep.impl.embedding.rules import ROW_STATE
from truestep.impl.errors import StepRefused
from truestep.impl.optim.choice import FUSED_BY_DEVICE
from truestep.impl.tensors import COMPUTE_DTYPE

_BACKENDS: Mapping[str, Backend] = {
    "reference": reference,
    "fused-cpu": fused_cpu,
    "fused-triton": fused_triton,
}


class TableBatchedEmbedding(nn.Module):
    """Many embedding tables with FBGEMM's input layout. `backward` updates the rows that were looked up.

    For gradient accumulation, clipping, a `GradScaler` or a scheduler, give the model to an
    `EmbeddingOptimizer`. The tables then wait for its `step()`.

    The tables are buffers, so they get no `.grad` and no other optimizer sees them. docs/embedding.md
    describes every argument.
    """

    _interpret_triton = False
    _group: dict[str, Any] | None = None
    """Its parameter group in an `EmbeddingOptimizer`, which then holds the learning rate and saves it."""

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

        # Autograd runs a backward pass only for something that wants a gradient.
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
        scaling.watch_scalers()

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
        return self._progress.lr if self._group is None else float(self._group["lr"])

    @lr.setter
    def lr(self, value: float) -> None:
        self._progress = self._progress._replace(lr=checked.learning_rate(value))
        if self._group is not None:
            self._group["lr"] = self._progress.lr

    @property
    def deferred(self) -> bool:
        """Whether the tables wait for an `EmbeddingOptimizer`, which sets this, or step in backward."""
        return isinstance(self._parameters["trainable"], DeferredParameter)

    @deferred.setter
    def deferred(self, value: bool) -> None:
        one_of("deferred", value, (True, False))
        if value != self.deferred:
            self.lr, self._group = self.lr, None
            self.trainable.grad = None
            self.trainable.__class__ = DeferredParameter if value else nn.Parameter

    @property
    def backend(self) -> str:
        """One of "reference", "fused-cpu" and "fused-triton"."""
        if not self._fused:
            return "reference"
        if self._interpret_triton:
            return "fused-triton"
        device = self._first_table().device
        if device.type not in FUSED_BY_DEVICE:
            raise StepRefused(f"There are no kernels for {device}. Move the module, or pass fused=False.")
        return FUSED_BY_DEVICE[device.type]

    def forward(
        self,
        indices: Tensor,
        offsets: Tensor,
        per_sample_weights: Tensor | None = None,
        feature_requires_grad: Sequence[bool] | Tensor | None = None,
        batch_size_per_feature_per_rank: Sequence[Sequence[int]] | None = None,
    ) -> Tensor:
        return node.look_up(
            self, indices, offsets, per_sample_weights, feature_requires_grad, batch_size_per_feature_per_rank
        )

    def extra_repr(self) -> str:
        found = self._settings
        return (
            f"{list(found.tables)}, optimizer={found.optimizer!r}, lr={self.lr:g}, pooling={found.pooling!r}"
        )

    def _first_table(self) -> Tensor:
        first = self._buffers["weight_0"]
        assert first is not None
        return first

    def _tables(self) -> Tables:
        """The weights and state, as kernels assume them. A user may have swapped one, or its `.data`."""
        first = self._first_table()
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
        return Tables(self._settings, *found, _BACKENDS[self.backend])

    def _step(self, tables: Tables, gradient: OutputGradient | RowGradient, lr: float) -> None:
        (_, seed, updates), settings, dtype = self._progress, tables.settings, tables.weights[0].dtype
        stochastic = settings.stochastic_rounding and dtype != COMPUTE_DTYPE[dtype]
        keys = rounding.table_keys(seed, updates, len(settings.tables)) if stochastic else None
        gradients.step(tables, gradient, Update(settings.scalars(lr), keys))
        self._progress = self._progress._replace(updates=updates + 1)
        torch.autograd.graph.increment_version(tables.weights + tables.state)

    def _kept_gradient(self) -> RowGradient | None:
        """What backward has left for a deferred step."""
        if not isinstance(self.trainable, DeferredParameter):
            return None
        first = self._first_table()
        return self.trainable.kept(first.device, COMPUTE_DTYPE[first.dtype])

    def _place_trainable(self) -> None:
        """Put it where the tables are. No checkpoint has it, so loading one can leave it behind."""
        old, first = self.trainable, self._first_table()
        if (old.device, old.dtype) == (first.device, first.dtype):
            return
        with torch.inference_mode(False):
            if torch._has_compatible_shallow_copy_type(old, first):
                old.data = first.new_empty(0)
            else:  # To or from the meta device, torch replaces a parameter too.
                self.trainable = type(old)(first.new_empty(0), old.requires_grad)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """What `.to()` and `.half()` call. The state moves with the tables, and keeps its precision."""
        first = self.weights[0]
        like = fn(first.new_empty(0))
        one_of("The tables' dtype", like.dtype, checked.DTYPES)
        state, wide = {id(tensor) for tensor in self.state}, COMPUTE_DTYPE[like.dtype]

        def convert(tensor: Tensor) -> Tensor:
            narrowed = id(tensor) in state and fn(tensor.new_empty(0)).dtype != wide
            new = tensor.to(like.device, wide) if narrowed else fn(tensor)
            if new is tensor:
                return new
            # After `to_empty`, users set the weights, and expect the state of a new optimizer.
            fresh = id(tensor) in state and tensor.is_meta
            return pages.prefer_huge(new.zero_() if fresh else new, filled=True)

        # torch would round a deferred gradient to the tables' dtype, and may replace the parameter's class.
        trainable, self._parameters["trainable"] = self.trainable, None
        try:
            super()._apply(convert, recurse)  # type: ignore[no-untyped-call]
        finally:
            self._parameters["trainable"] = trainable
        self._place_trainable()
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
            elif own[name].is_meta and not saved[name].is_meta:
                error_msgs.append(
                    f"{prefix}{name} is on the meta device, which holds no values. Pass assign=True, or call "
                    "to_empty first"
                )
            else:
                own[name].copy_(saved[name].detach())
        self._place_trainable()
        given = {key: saved[key].item() for key in checkpoint.Progress._fields if key in saved}
        self._progress = self._progress._replace(**given)


class _Tables(list[Tensor]):
    def __setitem__(self, *_: Any) -> NoReturn:
        raise TypeError(
            "Replacing an item of this list would not reach the module. Write table.copy_(values)."
        )
