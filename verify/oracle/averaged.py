"""Variants of Adam that keep a second, slower average: of the gradients, or of the weights."""

from __future__ import annotations

import math

import numpy as np

from truestep.verify.bounds import Bounded, Precision, average, either, power, product, scalar, spread
from truestep.verify.oracle.inputs import Inputs

_DOUBLE = Precision("float64")


def ademamix(x: Inputs) -> dict[str, Bounded]:
    """Pagliardini, Ablin and Grangier, "The AdEMAMix Optimizer: Better, Faster, Older" (2024), with its two
    warm-ups. The slow average has no bias correction."""
    (beta1, beta2, beta3), lr, alpha = x.options["betas"], x.option("lr"), x.option("alpha")
    if x.options["t_alpha"]:
        alpha = alpha * (x.count / x.option("t_alpha")).minimum(1.0)
    fast = average(x.held("exp_avg"), x.grad, beta1)
    slow = average(x.held("exp_avg_slow"), x.grad, _slow_beta(beta1, beta3, x.count, x.options["t_beta3"]))
    second = average(x.held("exp_avg_sq"), x.grad, beta2, square=True)

    bias1 = 1 - power(beta1, x.count)
    mixed = fast / bias1 + alpha * slow
    update = either(
        x.adaptive(mixed, second, beta2, times=[lr]),
        x.adaptive(fast, second, beta2, times=[lr], over=[bias1])
        + x.adaptive(slow, second, beta2, times=[lr, alpha]),
    )
    param = x.decay_at(lr, update, x.adaptive(mixed, second, beta2))
    return {"param": param, "exp_avg": fast, "exp_avg_slow": slow, "exp_avg_sq": second}


def _slow_beta(start: float, end: float, count: int, steps: float | None) -> Bounded:
    """The half-life, which is proportional to 1 / log(beta), grows evenly from `start`'s to `end`'s."""
    if not steps or not end:
        return scalar(end)
    done = (count / scalar(steps)).minimum(1.0)
    life = done / _log(end)
    if start:
        life = life + (1 - done) / _log(start)
    return power(Bounded(math.e, math.ulp(math.e)), 1 / life).minimum(end)


def _log(x: float) -> Bounded:
    """The subject's logarithm and this one are each good to one ulp."""
    return Bounded(math.log(x), 2 * math.ulp(math.log(x)))


def schedule_free_adamw(x: Inputs) -> dict[str, Bounded]:
    """Defazio et al., "The Road Less Scheduled" (2024), algorithm 1. The parameter is the paper's y, and its
    x is implied by y and z. As in schedulefree, the bias correction is inside the root and not in the rate,
    and a step's weight in the average is `count ** r * lr_max ** weight_lr_power`."""
    (beta1, beta2), lr, y = x.options["betas"], x.option("lr"), x.param
    if x.count < x.options["warmup_steps"] and lr.value:
        lr = lr * (x.count / x.option("warmup_steps"))
    lr_max, earlier = lr.maximum(x.held_scalar("lr_max", 0.0)), x.held_scalar("weight_sum", 0.0)
    weight = power(x.count, x.option("r")) * power(lr_max, x.option("weight_lr_power"))
    weight_sum = earlier + weight
    share = weight / weight_sum if weight_sum.value else scalar(0.0)

    z = x.held("z") if "z" in x.state else x.starting_as(y)
    second = average(x.held("exp_avg_sq"), x.grad, beta2, square=True)
    direction = x.adaptive(x.grad, second, beta2)
    if x.options["weight_decay"]:
        direction = direction + x.option("weight_decay") * y
    new_z = z - lr * direction
    # x moves a `share` of the way to the new z, and y is (1 - beta1) * z + beta1 * x. So x can be left out.
    new_y = either(
        average(y, z, 1 - share) - product(lr, 1 - beta1 * (1 - share), direction),
        average(y, new_z, 1 - share) - product(lr, 1 - scalar(beta1), 1 - share, direction),
    )
    numbers = {"lr_max": lr_max, "weight_sum": weight_sum}
    kept = {key: spread(number, np.shape(y.value), _DOUBLE) for key, number in numbers.items()}
    return {"param": new_y, "z": new_z, "exp_avg_sq": second, **kept}


def schedule_free_average(y: Bounded, z: Bounded, beta1: float) -> Bounded:
    """The paper's x, which `eval()` puts in the parameter."""
    ahead = 1 - 1 / scalar(beta1)
    return either(y + ahead * (z - y), (y - (1 - scalar(beta1)) * z) / beta1, y / beta1 + ahead * z)
