"""One optimizer step in float64, with a bound on how far a correct implementation can be from it.

The algorithms follow their papers and, for the options that the papers lack, the algorithm boxes in
torch.optim's documentation. Nothing here is shared with the optimizers that it judges.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from truestep.verify.bounds import Array, Bounded, Precision, exact
from truestep.verify.oracle import (
    averaged,
    clipping,
    descent,
    matrices,
    moments,
    scaled,
    signs,
    storage,
    tensorwise,
)
from truestep.verify.oracle.clipping import grad_norm as grad_norm
from truestep.verify.oracle.inputs import Inputs

_Algorithms = dict[str, Callable[[Inputs], dict[str, Bounded]]]
_CLASSIC: _Algorithms = {
    "adadelta": scaled.adadelta,
    "adagrad": scaled.adagrad,
    "adam": moments.adam,
    "adamax": moments.adamax,
    "adamw": moments.adamw,
    "asgd": descent.asgd,
    "lion": signs.lion,
    "nadam": moments.nadam,
    "radam": moments.radam,
    "rmsprop": scaled.rmsprop,
    "rprop": signs.rprop,
    "sgd": descent.sgd,
}
_TENSORWISE: _Algorithms = {
    "adafactor": matrices.adafactor,
    "cautious_adamw": tensorwise.cautious_adamw,
    "lamb": tensorwise.lamb,
    "muon": matrices.muon,
    "stable_adamw": tensorwise.stable_adamw,
}
_ALGORITHMS: _Algorithms = {
    **_CLASSIC,
    **_TENSORWISE,
    "ademamix": averaged.ademamix,
    "schedule_free_adamw": averaged.schedule_free_adamw,
    "sparse_adam": moments.sparse_adam,
}
SCALAR_STATE = ("mu_product", "eta", "mu", "lr_max", "weight_sum")

NAMES = tuple(_CLASSIC)
"""Those that anyone's optimizer can be compared with."""
ALL_NAMES = tuple(sorted(_ALGORITHMS))


def is_elementwise(name: str, options: Mapping[str, Any]) -> bool:
    """Whether `step` may be given any choice of elements. If not, it needs one whole parameter."""
    return name not in _TENSORWISE and options.get("state_format") != "8bit"


def step(
    name: str,
    param: Array,
    grad: Array,
    state: Mapping[str, Array],
    options: Mapping[str, Any],
    count: int,
    precision: Precision,
    *,
    norm: Bounded | None = None,
    listed: NDArray[np.bool_] | None = None,
) -> dict[str, Bounded]:
    """What "param" and each state tensor must hold after step number `count`, which is 1 for the first.

    The arrays are real, have one shape but for Adafactor's factors, and hold the exact stored values
    before the step, decoded if need be. `state` has torch's keys without "step"; a missing key takes its
    initial value. `options` is a torch param group, whose "state_format" and "rounding" widen the bounds.

    The keys of `SCALAR_STATE` are single numbers. Each is returned repeated to the parameter's shape, and is
    accepted in that form or as a 0-d array.

    With "max_grad_norm", `norm` is the `grad_norm` of all the step's gradients. `listed` marks the elements
    that a sparse gradient has.
    """
    results = unrounded(name, param, grad, state, options, count, precision, norm=norm, listed=listed)
    return {key: stored(key, result, options, precision) for key, result in results.items()}


def stored(key: str, result: Bounded, options: Mapping[str, Any], precision: Precision) -> Bounded:
    """One result of `unrounded`, with the error of its storage format."""
    if key in SCALAR_STATE:
        return result.stored()
    return (storage.of_param if key == "param" else storage.of_state)(precision.dtype, options).stored(result)


def unrounded(
    name: str,
    param: Array,
    grad: Array,
    state: Mapping[str, Array],
    options: Mapping[str, Any],
    count: int,
    precision: Precision,
    *,
    norm: Bounded | None = None,
    listed: NDArray[np.bool_] | None = None,
) -> dict[str, Bounded]:
    """The results of `step` as they are in the compute type, before they are stored."""
    if name not in _ALGORITHMS:
        raise ValueError(f"no oracle for {name!r}; there is one for {', '.join(ALL_NAMES)}")
    if count < 1:
        raise ValueError(f"steps are counted from 1, not {count}")
    for key, array in {"grad": grad, **state}.items():
        if key in SCALAR_STATE:
            if np.unique(array).size > 1:
                raise ValueError(f"{key} is a single number, but its elements differ")
            if np.ndim(array) == 0:
                continue
        if np.shape(array) != np.shape(param) and key not in matrices.FACTORS:
            raise ValueError(f"{key} has shape {np.shape(array)}, but param has shape {np.shape(param)}")
    gradient = exact(grad, precision)
    if options.get("maximize", False):
        gradient = -gradient
    if (limit := options.get("max_grad_norm")) is not None:
        if norm is None:
            raise ValueError("max_grad_norm needs the norm of all the gradients")
        # torch adds a margin to the norm, and timm's Lamb does not.
        gradient = clipping.clipped(gradient, norm, limit, 0.0 if name == "lamb" else 1e-6)
    with np.errstate(all="ignore"):
        return _ALGORITHMS[name](
            Inputs(exact(param, precision), gradient, state, options, count, precision, listed)
        )
