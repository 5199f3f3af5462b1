"""Algorithms that step by a sign."""

from __future__ import annotations

import math

import numpy as np

from truestep.verify.bounds import Bounded, average, by_sign, either, filled, scalar, sign_of_product, spread
from truestep.verify.oracle.inputs import Inputs


def lion(x: Inputs) -> dict[str, Bounded]:
    """Chen et al., "Symbolic Discovery of Optimization Algorithms" (2023), algorithm 2."""
    (beta1, beta2), lr, momentum = x.options["betas"], x.option("lr"), x.held("exp_avg")
    blend = average(momentum, x.grad, beta1)
    # Zeros blend to an exact zero in every form, so there the sign is not in doubt.
    still = (x.grad.value == 0) & ((momentum.value == 0) | (beta1 == 0)) & np.isfinite(blend.error)
    blend = Bounded(blend.value, np.where(still, 0.0, blend.error), x.precision)

    def moved(sign: float) -> Bounded:
        apart = x.decay_and_descend(scalar(sign * x.options["lr"]))
        if x.options["weight_decay"] == 0:
            return apart
        return either(apart, x.param - lr * (sign + x.option("weight_decay") * x.param))

    return {
        "param": by_sign(blend, negative=moved(-1.0), zero=moved(0.0), positive=moved(1.0)),
        "exp_avg": average(momentum, x.grad, beta2),
    }


def rprop(x: Inputs) -> dict[str, Bounded]:
    """Riedmiller and Braun, "A Direct Adaptive Method for Faster Backpropagation Learning" (1993). As torch
    documents it, an element whose gradient changes sign rests for a step instead of backtracking.

    Both limits apply to every step size, as they do in torch. Its documentation limits only a size that
    changes, and only in that direction, which differs for a size that starts outside the limits.
    """
    (shrink, grow), (least, most) = x.options["etas"], x.options["step_sizes"]
    shape = x.param.value.shape
    initial = spread(x.option("lr"), shape, x.precision)
    size = x.held("step_size") if "step_size" in x.state else x.starting_as(initial)

    def limited(size: Bounded) -> Bounded:
        size = size.maximum(least)
        return size if most == math.inf else size.minimum(most)

    def moved(size: Bounded) -> Bounded:
        size = either(size, size.stored())
        return by_sign(x.grad, negative=x.param + size, zero=x.param, positive=x.param - size)

    shrunk, kept, grown = limited(size * shrink), limited(size), limited(size * grow)
    agreement = sign_of_product(x.held("prev"), x.grad)
    return {
        "param": by_sign(agreement, negative=x.param, zero=moved(kept), positive=moved(grown)),
        "prev": by_sign(agreement, negative=filled(shape, 0.0, x.precision), zero=x.grad, positive=x.grad),
        "step_size": by_sign(agreement, negative=shrunk, zero=kept, positive=grown),
    }
