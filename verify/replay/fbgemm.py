"""FBGEMM's recorded steps, on every back end of `TableBatchedEmbedding`."""

import functools
import importlib.util
import math
from typing import Any

import numpy as np
import torch

from truestep.verify.core.errors import Violation
from truestep.verify.core.evidence import flat
from truestep.verify.embedding import built_in
from truestep.verify.replay.recorded import Cases, Fields, Malformed, numbers, require_close

_OPTIMIZERS = {"EXACT_SGD": "sgd", "EXACT_ADAGRAD": "adagrad", "EXACT_ROWWISE_ADAGRAD": "rowwise_adagrad"}
_DTYPES = {"FP32": torch.float32, "FP16": torch.float16, "BF16": torch.bfloat16}


def cases(file: Fields, device: str) -> Cases:
    paths = [
        x for x in reversed(built_in.paths(device)) if "triton" not in x or importlib.util.find_spec("triton")
    ]
    for case in file["cases"]:
        yield str(case["name"]), functools.partial(_replay, case, paths, device)


def _replay(case: Fields, paths: list[str], device: str) -> str | None:
    follows = case.choice("upstream_follows_formula", {True: True, False: False})
    for path in paths:
        try:
            _on_path(case, follows, path, device)
        except Violation as violation:
            raise Violation(f"on the {path} back end, {violation}") from None
    return None if follows else "FBGEMM's CPU build ignores an option here; the result matches the formula"


def _on_path(case: Fields, follows: bool, path: str, device: str) -> None:
    tolerance = case["tolerance"]
    if not (isinstance(tolerance, float | int) and 0 <= tolerance < math.inf):
        raise Malformed(f"'tolerance' is {tolerance!r:.40}, and not a finite number of 0 or more")
    module, steps = _module(case, path, device), case.objects("steps")
    recorded = case.object("upstream").objects("steps")
    if len(steps) != len(recorded):
        raise Malformed(f"it has {len(steps)} steps, and results for {len(recorded)}")

    for number, (step, theirs) in enumerate(zip(steps, recorded, strict=True), 1):
        indices, offsets = (torch.tensor(x, device=device) for x in _lookups(case, step))
        weights = None
        if case["weighted"]:
            weights = torch.tensor(step.numbers("per_sample_weights"), dtype=torch.float32, device=device)
            weights.requires_grad_()
        output = module(indices, offsets, weights, None, case["batch_per_feature_per_rank"])
        grad = torch.tensor(step.numbers("grad_output")).to(output)
        if grad.numel() != output.numel():
            raise Malformed(
                f"step {number} has a gradient of shape {tuple(grad.shape)}, for {tuple(output.shape)}"
            )
        output.backward(grad.reshape(output.shape))
        if follows or number == 1:  # Later outputs come from rows that FBGEMM has updated wrongly.
            require_close(
                f"the output of step {number}",
                flat(output).reshape(output.shape),
                theirs["output"],
                tolerance,
            )
            if weights is not None and weights.grad is not None:
                what = f"the per-sample weights' gradient of step {number}"
                require_close(what, flat(weights.grad), theirs["per_sample_weights_grad"], tolerance)

    final = case.object("upstream" if follows else "formula")
    for name in ("weights", "state"):
        ours, tables = getattr(module, name), final[name] or []
        if len(ours) != len(tables):
            raise Violation(f"there are {len(ours)} tensors of {name}, where {len(tables)} are recorded")
        for table, (tensor, values) in enumerate(zip(ours, tables, strict=True)):
            require_close(f"table {table}'s {name}", flat(tensor).reshape(tensor.shape), values, tolerance)


def _module(case: Fields, path: str, device: str) -> Any:
    optimizer = case.choice("optimizer", _OPTIMIZERS)
    mode = case.choice("weight_decay_mode", {"NONE": None, "L2": "l2", "DECOUPLE": "decoupled"})
    # FBGEMM applies these to row-wise Adagrad alone, and a decay only with a mode.
    rowwise = optimizer == "rowwise_adagrad"
    try:
        module = built_in.build(
            path,
            list(zip(case["rows"], case["dims"], strict=True)),
            optimizer,
            case["lr"],
            case["eps"],
            case.choice("pooling", {"SUM": "sum", "MEAN": "mean", "NONE": "none"}),
            feature_table_map=case["feature_table_map"],
            weight_decay=case["weight_decay"] if rowwise and mode else 0.0,
            weight_decay_mode=mode or "l2",
            max_norm=(case["max_norm"] or None) if rowwise else None,
            max_gradient=case["max_gradient"],
            stochastic_rounding=case["stochastic_rounding"],
            dtype=case.choice("weights_dtype", _DTYPES),
            output_dtype=case.choice("output_dtype", _DTYPES),
            device=device,
        )
        starts = [numbers(x, "a table of 'weights'") for x in case["weights"]]
    except (TypeError, ValueError) as error:
        raise Malformed(f"its settings are not valid: {error}") from None
    if [x.shape for x in starts] != [x.shape for x in module.weights]:
        raise Malformed("the shapes of 'weights' are not those in 'rows' and 'dims'")
    for table, values in zip(module.weights, starts, strict=True):
        table.copy_(torch.from_numpy(values))
    return module


def _lookups(case: Fields, step: Fields) -> tuple[Any, Any]:
    """The indices and offsets as FBGEMM repairs them, which truestep would refuse to do."""
    kind = case.choice("index_dtype", {"int32": np.int32, "int64": np.int64})
    indices, offsets = step.numbers("indices"), step.numbers("offsets")
    if any(x.ndim != 1 or (x != np.rint(x)).any() for x in (indices, offsets)) or not len(offsets):
        raise Malformed("'indices' and 'offsets' must be lists of whole numbers")
    if case.choice("bounds_check", {"WARNING": True, "IGNORE": True, "FATAL": False, "NONE": False}):
        features = case["feature_table_map"]
        sizes = case["batch_per_feature_per_rank"] or [[(len(offsets) - 1) // len(features)]] * len(features)
        offsets[-1] = len(indices)
        starts = offsets[np.cumsum([0, *map(sum, sizes)])].astype(int)
        for table, begin, end in zip(features, starts, starts[1:], strict=False):
            own = indices[begin:end]
            own[(own < 0) | (own >= case["rows"][table])] = 0
    return indices.astype(kind), offsets.astype(kind)
