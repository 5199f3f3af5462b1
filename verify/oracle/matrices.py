"""Algorithms that work on the rows and columns of a parameter."""

from __future__ import annotations

import math

import numpy as np

from truestep.verify.bounds import Bounded, average, exact, power, product, scalar, spacing, summed
from truestep.verify.bounds.reductions import in_bfloat16, matrix_product, mean_square, squares, transposed
from truestep.verify.oracle.inputs import Inputs

FACTORS = {"row_var": -1, "col_var": -2}
"""Adafactor's state for a matrix, with the axis that each has averaged."""


def adafactor(x: Inputs) -> dict[str, Bounded]:
    """Shazeer and Stern, "Adafactor: Adaptive Learning Rates with Sublinear Memory Cost" (2018), algorithms
    4 and 5. As in torch, the factors hold means and not sums, the first eps is a floor under the estimate's
    root and not an addend, `lr` caps the relative step, and weight decay is decoupled."""
    (floor, least_size), shape = x.options["eps"], x.param.value.shape
    floor = scalar(float(spacing(np.ones(()), x.precision.dtype)) if floor is None else floor)
    decay = 1 - power(x.count, x.option("beta2_decay"))
    if len(shape) < 2:
        estimate = average(x.held("variance"), x.grad, decay, square=True)
        state = {"variance": estimate}
    else:
        means = {key: mean_square(x.grad, axis) for key, axis in FACTORS.items()}
        state = {
            key: average(exact(x.state.get(key, np.zeros_like(new.value)), x.precision), new, decay)
            for key, new in means.items()
        }
        overall = summed(state["row_var"][..., 0] / shape[-2])[..., None, None]
        estimate = product(state["row_var"], state["col_var"], over=[overall.maximum(floor)])
    update = product(x.grad, over=[estimate.maximum(floor * floor).sqrt()])

    relative = x.option("lr").minimum(power(x.count, -0.5))
    size = mean_square(x.param).sqrt().maximum(least_size)
    excess = (mean_square(update).sqrt() / x.option("d")).maximum(1.0)
    return {"param": x.decay_and_descend(product(relative, size, update, over=[excess])), **state}


def muon(x: Inputs) -> dict[str, Bounded]:
    """Jordan et al., "Muon: An optimizer for hidden layers in neural networks" (2024), with the weight decay
    and the second adjustment of Liu et al., "Muon is Scalable for LLM Training" (2025). As in torch, the
    buffer is an average and not a sum."""
    momentum, (rows, columns) = x.options["momentum"], x.param.value.shape
    buffer = average(x.held("momentum_buffer"), x.grad, momentum)
    direction = average(x.grad, buffer, 1 - scalar(momentum)) if x.options["nesterov"] else buffer
    direction = (
        transposed(_orthogonalized(transposed(direction), x))
        if rows > columns
        else _orthogonalized(direction, x)
    )
    aspect = rows / scalar(columns)
    adjustment = {
        "original": aspect.maximum(1.0).sqrt(),
        "spectral_unclamped": aspect.sqrt(),
        "match_rms_adamw": 0.2 * scalar(max(rows, columns)).sqrt(),
    }[x.options["adjust_lr_fn"] or "original"]
    return {"param": x.decay_and_descend(x.option("lr") * adjustment * direction), "momentum_buffer": buffer}


def _orthogonalized(wide: Bounded, x: Inputs) -> Bounded:
    """The Newton-Schulz iteration, with its roundings to bfloat16 as part of the algorithm.

    Five iterations can magnify one such rounding 485 times, so a bound that charged for each would allow any
    step at all. This makes the same roundings as torch instead: one for the input, its norm and their
    quotient, and one for each of an iteration's three matrix products. That leaves no error, unless a float32
    sum comes too near a tie. Its error then grows, and an element is not judged once that is half the size of
    a typical one. In a large matrix, some sum nearly always comes that near.
    """
    a, b, c = x.options["ns_coefficients"]
    matrix = in_bfloat16(wide)
    terms = squares(matrix)
    norm = summed(Bounded(terms.value.ravel(), terms.error.ravel(), terms.precision, floor=0.0)).sqrt()
    matrix = in_bfloat16(product(matrix, over=[in_bfloat16(norm.maximum(x.option("eps")))]))
    for _ in range(x.options["ns_steps"]):
        gram = in_bfloat16(matrix_product(matrix, transposed(matrix)))
        factor = in_bfloat16(b * gram + c * matrix_product(gram, gram))
        matrix = in_bfloat16(a * matrix + matrix_product(factor, matrix))
    telling = matrix.error <= 0.5 / math.sqrt(max(wide.value.shape[1], 1))
    return Bounded(matrix.value, np.where(telling, matrix.error, math.inf), x.precision)
