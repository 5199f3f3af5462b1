"""FBGEMM's recorded steps, on every back end of `TableBatchedEmbedding`."""

import importlib.util
import sys
from typing import Annotated, Any, Literal, TypeAlias

import numpy as np
import torch
from msgspec import Meta, Struct

from truestep.verify.core.errors import Violation
from truestep.verify.core.evidence import flat
from truestep.verify.embedding import built_in
from truestep.verify.replay.recorded import Malformed, Numbers, require_close

_DTYPES = {"FP32": torch.float32, "FP16": torch.float16, "BF16": torch.bfloat16}
_Dtype: TypeAlias = Literal["FP32", "FP16", "BF16"]
_REPAIRED = (
    "truestep refuses an index or a last offset that is out of range, where FBGEMM takes row 0 or the number "
    "of indices; with that repair made first, the results match"
)
_IGNORED = "FBGEMM's CPU build ignores an option here; the result matches the formula"


class _Step(Struct):
    indices: list[int]
    offsets: Annotated[list[int], Meta(min_length=1)]
    grad_output: Numbers
    per_sample_weights: Numbers | None = None


class _StepResult(Struct):
    output: Numbers
    per_sample_weights_grad: Numbers | None = None


class _Tables(Struct):
    weights: list[Numbers]
    state: list[Numbers] | None


class _Upstream(_Tables):
    steps: list[_StepResult]


class Recorded(Struct):
    rows: list[int]
    dims: list[int]
    feature_table_map: list[int]
    optimizer: Literal["EXACT_SGD", "EXACT_ADAGRAD", "EXACT_ROWWISE_ADAGRAD"]
    pooling: Literal["SUM", "MEAN", "NONE"]
    weighted: bool
    lr: float
    eps: float
    weight_decay: float
    weight_decay_mode: Literal["NONE", "L2", "DECOUPLE"]
    max_norm: float | None
    max_gradient: float | None
    weights_dtype: _Dtype
    output_dtype: _Dtype
    index_dtype: Literal["int32", "int64"]
    stochastic_rounding: bool
    bounds_check: Literal["WARNING", "IGNORE", "FATAL", "NONE"]
    batch_per_feature_per_rank: list[list[int]] | None
    weights: list[Numbers]
    steps: list[_Step]
    upstream: _Upstream
    tolerance: Annotated[float, Meta(ge=0, le=sys.float_info.max)]
    upstream_follows_formula: bool
    formula: _Tables | None = None

    def __post_init__(self) -> None:
        if len(self.steps) != len(self.upstream.steps):
            raise ValueError(f"it has {len(self.steps)} steps, and results for {len(self.upstream.steps)}")
        given = [x.per_sample_weights for x in self.steps]
        given += [x.per_sample_weights_grad for x in self.upstream.steps]
        if self.weighted and any(x is None for x in given):
            raise ValueError("it is weighted, and a step lacks `per_sample_weights` or their gradient")


def replay(case: Recorded, device: str) -> list[str]:
    final = case.upstream if case.upstream_follows_formula else case.formula
    if final is None:
        raise Malformed("FBGEMM does not follow the formula here, and `formula` is missing")
    repaired = False
    for backend in reversed(built_in.paths(device)):
        if "triton" not in backend or importlib.util.find_spec("triton"):
            try:
                repaired |= _on_backend(case, final, backend, device)
            except Violation as violation:
                raise Violation(f"on the {backend} back end, {violation}") from None
    reasons = [_REPAIRED] if repaired else []
    return reasons if case.upstream_follows_formula else [*reasons, _IGNORED]


def _on_backend(case: Recorded, final: _Tables, backend: str, device: str) -> bool:
    """Says whether any lookups had to be repaired."""
    module, repaired = _module(case, backend, device), False

    def forward(lookups: tuple[list[int], list[int]], weights: torch.Tensor | None) -> Any:
        dtype = getattr(torch, case.index_dtype)
        indices, offsets = (torch.tensor(x, dtype=dtype, device=device) for x in lookups)
        return module(indices, offsets, weights, None, case.batch_per_feature_per_rank)

    for number, (step, theirs) in enumerate(zip(case.steps, case.upstream.steps, strict=True), 1):
        weights = None
        if case.weighted:
            weights = torch.tensor(
                step.per_sample_weights, dtype=torch.float32, device=device
            ).requires_grad_()
        if (lookups := _as_fbgemm_repairs(case, step)) != (step.indices, step.offsets):
            try:
                forward((step.indices, step.offsets), weights)
            except (IndexError, ValueError):
                repaired = True
            else:
                raise Violation(f"step {number} has lookups that are out of range, and they were not refused")
        output = forward(lookups, weights)
        grad = torch.tensor(step.grad_output).to(output)
        if grad.numel() != output.numel():
            raise Malformed(
                f"step {number} has a gradient of shape {tuple(grad.shape)}, for {tuple(output.shape)}"
            )
        output.backward(grad.reshape(output.shape))
        # Later outputs come from rows that FBGEMM has updated wrongly.
        if case.upstream_follows_formula or number == 1:
            what = f"the output of step {number}"
            require_close(what, flat(output).reshape(output.shape), theirs.output, case.tolerance)
            if weights is not None:
                what = f"the per-sample weights' gradient of step {number}"
                if weights.grad is None:
                    raise Violation(f"{what} is None")
                require_close(what, flat(weights.grad), theirs.per_sample_weights_grad, case.tolerance)

    for name, tables in (("weights", final.weights), ("state", final.state or [])):
        if len(ours := getattr(module, name)) != len(tables):
            raise Violation(f"there are {len(ours)} tensors of {name}, where {len(tables)} are recorded")
        for table, (tensor, values) in enumerate(zip(ours, tables, strict=True)):
            require_close(
                f"table {table}'s {name}", flat(tensor).reshape(tensor.shape), values, case.tolerance
            )
    return repaired


def _module(case: Recorded, backend: str, device: str) -> Any:
    # FBGEMM applies these to row-wise Adagrad alone, and a decay only with a mode.
    rowwise = case.optimizer == "EXACT_ROWWISE_ADAGRAD"
    try:
        module = built_in.build(
            backend,
            list(zip(case.rows, case.dims, strict=True)),
            case.optimizer.removeprefix("EXACT_").lower(),
            case.lr,
            case.eps,
            case.pooling.lower(),
            feature_table_map=case.feature_table_map,
            weight_decay=case.weight_decay if rowwise and case.weight_decay_mode != "NONE" else 0.0,
            weight_decay_mode="decoupled" if case.weight_decay_mode == "DECOUPLE" else "l2",
            max_norm=(case.max_norm or None) if rowwise else None,
            max_gradient=case.max_gradient,
            stochastic_rounding=case.stochastic_rounding,
            dtype=_DTYPES[case.weights_dtype],
            output_dtype=_DTYPES[case.output_dtype],
            device=device,
        )
    except (TypeError, ValueError) as error:
        raise Malformed(f"its settings are not valid: {error}") from None
    if [x.shape for x in case.weights] != [x.shape for x in module.weights]:
        raise Malformed("the shapes of `weights` are not those in `rows` and `dims`")
    for table, values in zip(module.weights, case.weights, strict=True):
        table.copy_(torch.from_numpy(values))
    return module


def _as_fbgemm_repairs(case: Recorded, step: _Step) -> tuple[list[int], list[int]]:
    """The indices and the offsets."""
    if case.bounds_check not in ("WARNING", "IGNORE"):
        return step.indices, step.offsets
    indices, offsets = np.array(step.indices, np.int64), [*step.offsets[:-1], len(step.indices)]
    features = case.feature_table_map
    sizes = case.batch_per_feature_per_rank or [[(len(offsets) - 1) // len(features)]] * len(features)
    starts = np.take(offsets, np.cumsum([0, *map(sum, sizes)]))
    for table, begin, end in zip(features, starts, starts[1:], strict=False):
        own = indices[begin:end]
        own[(own < 0) | (own >= case.rows[table])] = 0
    return indices.tolist(), offsets
