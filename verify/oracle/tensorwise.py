"""Variants of Adam that scale each tensor's step by a number taken from that whole tensor."""

from __future__ import annotations

from truestep.verify.bounds import Bounded, average, by_sign, either, filled, power, product, scalar
from truestep.verify.bounds.reductions import exact_where, is_zero, maybe_rounded, mean, squares, total
from truestep.verify.oracle.inputs import Inputs


def lamb(x: Inputs) -> dict[str, Bounded]:
    """You et al., "Large Batch Optimization for Deep Learning: Training BERT in 76 minutes" (2019),
    algorithm 2, with the identity for phi. As in timm, the trust ratio is 1 where either norm is zero, and
    without weight decay unless `always_adapt` is set. `trust_clip` is from Fong, Chen and Chen, "Improving
    Layer-wise Adaptive Rate Methods using Trust Ratio Clipping" (2020)."""
    (beta1, beta2), decay, momentum = x.options["betas"], x.options["weight_decay"], x.held("exp_avg")
    first = average(momentum, x.grad, beta1)
    second = average(x.held("exp_avg_sq"), x.grad, beta2, square=True)
    update = x.adaptive(first, second, beta2, over=[1 - power(beta1, x.count)])
    still = is_zero(x.grad) & (is_zero(momentum) | (beta1 == 0))
    if decay:
        update, still = update + decay * x.param, still & is_zero(x.param)
    update = exact_where(update, still)

    trust = one = scalar(1.0)
    if decay or x.options["always_adapt"]:
        size, length = total(squares(x.param)), total(squares(update))
        trust = either(size.sqrt() / length.sqrt(), (size / length).sqrt())
        for norm in (length, size):
            trust = by_sign(norm, negative=one, zero=one, positive=trust)
        if x.options["trust_clip"]:
            trust = trust.minimum(1.0)
    return {"param": x.param - product(x.option("lr"), trust, update), "exp_avg": first, "exp_avg_sq": second}


def stable_adamw(x: Inputs) -> dict[str, Bounded]:
    """Wortsman et al., "Stable and low-precision training for large-scale vision-language models" (2023),
    algorithm 2. The betas carry the bias corrections, so the moments need none."""
    (beta1, beta2), eps = x.options["betas"], x.option("eps")
    first = average(x.held("exp_avg"), x.grad, _debiased(beta1, x.count))
    second = average(x.held("exp_avg_sq"), x.grad, _debiased(beta2, x.count), square=True)
    root = second.sqrt()
    surprise = either(
        product(abs(x.grad), abs(x.grad), over=[second.maximum(eps * eps)]),
        squares(product(x.grad, over=[root.maximum(eps)])),
    )
    rate = maybe_rounded(x.option("lr"), x.precision) / mean(surprise).sqrt().maximum(1.0)
    param = x.decay_at(rate, product(rate, first, over=[root + eps]), product(first, over=[root + eps]))
    return {"param": param, "exp_avg": first, "exp_avg_sq": second}


def _debiased(beta: float, count: int) -> Bounded:
    faded = power(beta, count)
    return either(
        beta * (1 - power(beta, count - 1)) / (1 - faded),
        (beta - faded) / (1 - faded),
        1 - (1 - scalar(beta)) / (1 - faded),
    )


def cautious_adamw(x: Inputs) -> dict[str, Bounded]:
    """Liang, Chen, Liu and Liu, "Cautious Optimizers: Improving Training with One Line of Code" (2024). Only
    the elements whose momentum agrees with their gradient move. As in timm, their step is divided by their
    share of the tensor, or by 0.001 if that is more."""
    (beta1, beta2), lr = x.options["betas"], x.option("lr")
    first = average(x.held("exp_avg"), x.grad, beta1)
    second = average(x.held("exp_avg_sq"), x.grad, beta2, square=True)
    # Where the product may underflow or the momentum may cancel, either answer is covered.
    agreement = exact_where(first * x.grad, is_zero(x.grad))
    no, yes = (filled(x.param.value.shape, each, x.precision) for each in (0.0, 1.0))
    mask = by_sign(agreement, negative=no, zero=no, positive=yes)
    boost = 1 / mean(abs(mask)).maximum(maybe_rounded(1e-3, x.precision))
    update = x.adaptive(first, second, beta2, times=[lr, boost, mask], over=[1 - power(beta1, x.count)])
    return {"param": x.decay_and_descend(update), "exp_avg": first, "exp_avg_sq": second}
