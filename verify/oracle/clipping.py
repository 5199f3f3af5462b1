"""Clipping by the norm of all gradients: Pascanu, Mikolov and Bengio, "On the difficulty of training
Recurrent Neural Networks" (2013), algorithm 1."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from truestep.verify.bounds import Array, Bounded, Precision, exact, product
from truestep.verify.bounds.reductions import exact_where, is_zero, maybe_rounded, squares, total


def grad_norm(grads: Iterable[tuple[Array, Precision]]) -> Bounded:
    """The 2-norm over all the gradients. Each is squared in its own compute type."""
    terms = [squares(exact(np.ravel(grad), precision)) for grad, precision in grads]
    values, errors = (
        np.concatenate([[], *each]) for each in ([x.value for x in terms], [x.error for x in terms])
    )
    return total(Bounded(values, errors, floor=0.0)).sqrt()


def clipped(grad: Bounded, norm: Bounded, limit: float, margin: float) -> Bounded:
    """`grad * min(1, limit / (norm + margin))`."""
    assert grad.precision
    padded = maybe_rounded(norm, grad.precision) + maybe_rounded(margin, grad.precision)
    most = maybe_rounded(limit, grad.precision)
    if padded.value + padded.error < limit * (1 - 2.0**-20):  # Further below it than any rounding reaches.
        return grad
    return exact_where(product(grad, over=[(padded / most).maximum(1.0)]), is_zero(grad))
