"""One optimizer step in float64, with a bound on how far a correct implementation can be from it.

The algorithms follow their papers and, for the options that the papers lack, the algorithm boxes in
torch.optim's documentation. Nothing here is shared with the optimizers that it judges.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from truestep.verify.bounds import Array, Bounded, Precision, exact
from truestep.verify.oracle import descent, moments, scaled, signs
from truestep.verify.oracle.inputs import Inputs

_ALGORITHMS: dict[str, Callable[[Inputs], dict[str, Bounded]]] = {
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
SCALAR_STATE = ("mu_product", "eta", "mu")

NAMES = tuple(_ALGORITHMS)


def step(
    name: str,
    param: Array,
    grad: Array,
    state: Mapping[str, Array],
    options: Mapping[str, Any],
    count: int,
    precision: Precision,
) -> dict[str, Bounded]:
    """What "param" and each state tensor must hold after step number `count`, which is 1 for the first.

    The arrays are real, have one shape, and hold the subject's exact stored values before the step. `state`
    has torch's keys without "step"; a missing key takes its initial value. `options` is a torch param group.

    "mu_product", "eta" and "mu" are single numbers, stored in float32. Each is returned repeated to the
    parameter's shape, and is accepted in that form or as a 0-d array.
    """
    if name not in _ALGORITHMS:
        raise ValueError(f"no oracle for {name!r}; there is one for {', '.join(NAMES)}")
    if count < 1:
        raise ValueError(f"steps are counted from 1, not {count}")
    for key, array in {"grad": grad, **state}.items():
        if key in SCALAR_STATE:
            if np.unique(array).size > 1:
                raise ValueError(f"{key} is a single number, but its elements differ")
            if np.ndim(array) == 0:
                continue
        if np.shape(array) != np.shape(param):
            raise ValueError(f"{key} has shape {np.shape(array)}, but param has shape {np.shape(param)}")
    gradient = exact(grad, precision)
    if options.get("maximize", False):
        gradient = -gradient
    inputs = Inputs(exact(param, precision), gradient, state, options, count, precision)
    return {key: result.stored() for key, result in _ALGORITHMS[name](inputs).items()}
