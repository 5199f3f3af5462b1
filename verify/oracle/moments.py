"""Adam and its variants."""

from __future__ import annotations

import numpy as np

from truestep.verify.bounds import Bounded, average, by_sign, either, exact, power, product, scalar
from truestep.verify.oracle.inputs import SINGLE, Inputs


def adam(x: Inputs, decoupled: bool = False) -> dict[str, Bounded]:
    """Kingma and Ba, "Adam: A Method for Stochastic Optimization" (2015), algorithm 1. `amsgrad` is from
    Reddi, Kale and Kumar, "On the Convergence of Adam and Beyond" (2018)."""
    decoupled = decoupled or x.options.get("decoupled_weight_decay", False)
    (beta1, beta2), lr, eps = x.options["betas"], x.option("lr"), x.option("eps")
    grad = x.grad if decoupled else x.penalized_grad()
    first = average(x.held("exp_avg"), grad, beta1)
    second = average(x.held("exp_avg_sq"), grad, beta2, square=True)
    state = {"exp_avg": first, "exp_avg_sq": second}
    if x.options.get("amsgrad", False):
        second = state["max_exp_avg_sq"] = second.maximum(x.held("max_exp_avg_sq"))

    bias1, bias2 = 1 - power(beta1, x.count), 1 - power(beta2, x.count)
    root, root_bias2 = second.sqrt(), bias2.sqrt()
    corrected_root = either(root / root_bias2, (second / bias2).sqrt())
    update = either(
        product(lr, first, over=[bias1, corrected_root + eps]),
        # With both corrections folded into the scalars, the divisor is smaller and magnifies underflow more.
        product(lr * root_bias2 / bias1, first, over=[root + eps * root_bias2]),
    )
    return {"param": x.decay_and_descend(update) if decoupled else x.param - update, **state}


def adamw(x: Inputs) -> dict[str, Bounded]:
    """Loshchilov and Hutter, "Decoupled Weight Decay Regularization" (2019), algorithm 2. As torch documents
    it, the decay is scaled by the learning rate."""
    return adam(x, decoupled=True)


def sparse_adam(x: Inputs) -> dict[str, Bounded]:
    """Adam on the elements that a sparse gradient lists, and no change to the others. It has the form at the
    end of Kingma and Ba's section 2, where eps is added before the bias is corrected."""
    (beta1, beta2), old = x.options["betas"], {key: x.held(key) for key in ("exp_avg", "exp_avg_sq")}
    first = average(old["exp_avg"], x.grad, beta1)
    second = average(old["exp_avg_sq"], x.grad, beta2, square=True)
    rate = x.option("lr") * (1 - power(beta2, x.count)).sqrt() / (1 - power(beta1, x.count))
    param = x.param - product(rate, first, over=[second.sqrt() + x.option("eps")])
    listed = exact(np.ones_like(x.param.value) if x.listed is None else x.listed, x.precision)
    return {
        key: by_sign(listed, negative=before, zero=before, positive=after)
        for (key, before), after in zip(
            {"param": x.param, **old}.items(), (param, first, second), strict=True
        )
    }


def adamax(x: Inputs) -> dict[str, Bounded]:
    """Kingma and Ba (2015), algorithm 2. As torch documents it, eps is added to the gradient's magnitude."""
    (beta1, beta2), grad = x.options["betas"], x.penalized_grad()
    first = average(x.held("exp_avg"), grad, beta1)
    norm = (beta2 * x.held("exp_inf")).maximum(abs(grad) + x.option("eps"))
    update = product(x.option("lr"), first, over=[1 - power(beta1, x.count), norm])
    return {"param": x.param - update, "exp_avg": first, "exp_inf": norm}


def nadam(x: Inputs) -> dict[str, Bounded]:
    """Dozat, "Incorporating Nesterov Momentum into Adam" (2016), with the momentum schedule that torch
    documents."""
    decoupled = x.options.get("decoupled_weight_decay", False)
    (beta1, beta2), lr, eps = x.options["betas"], x.option("lr"), x.option("eps")
    grad = x.grad if decoupled else x.penalized_grad()
    first = average(x.held("exp_avg"), grad, beta1)
    second = average(x.held("exp_avg_sq"), grad, beta2, square=True)

    mu, mu_next = (
        beta1 * (1 - 0.5 * power(0.96, t * x.option("momentum_decay"))) for t in (x.count, x.count + 1)
    )
    # The bound of a float32 product also holds a float64 one, whether or not that is then rounded.
    mu_product = exact(x.held_scalar("mu_product", 1.0), SINGLE) * mu
    on_host = Bounded(mu_product.value, mu_product.error)
    grad_weight, first_weight = (1 - mu) / (1 - on_host), mu_next / (1 - on_host * mu_next)

    def descend(update: Bounded) -> Bounded:
        return x.decay_and_descend(update) if decoupled else x.param - update

    bias2 = 1 - power(beta2, x.count)
    root, root_bias2 = second.sqrt(), bias2.sqrt()
    forms = []
    for rate, divisor in (
        (lr, either(root / root_bias2, (second / bias2).sqrt()) + eps),
        (lr * root_bias2, root + eps * root_bias2),
    ):
        by_grad = product(rate, grad_weight, grad, over=[divisor])
        by_first = product(rate, first_weight, first, over=[divisor])
        blended = product(rate, grad_weight * grad + first_weight * first, over=[divisor])
        forms += [
            descend(either(blended, by_grad + by_first)),
            descend(by_grad) - by_first,
            descend(by_first) - by_grad,
        ]
    return {
        "param": either(*forms),
        "exp_avg": first,
        "exp_avg_sq": second,
        "mu_product": x.kept_scalar(mu_product),
    }


def radam(x: Inputs) -> dict[str, Bounded]:
    """Liu et al., "On the Variance of the Adaptive Learning Rate and Beyond" (2020), algorithm 2. As torch
    documents it, the threshold is 5, and eps is added to the root before its bias is corrected."""
    decoupled = x.options.get("decoupled_weight_decay", False)
    (beta1, beta2), lr = x.options["betas"], x.option("lr")
    grad = x.grad if decoupled else x.penalized_grad()
    first = average(x.held("exp_avg"), grad, beta1)
    second = average(x.held("exp_avg_sq"), grad, beta2, square=True)

    faded = power(beta2, x.count)
    bias1, bias2 = 1 - power(beta1, x.count), 1 - faded
    rho_inf = 2 / (1 - scalar(beta2)) - 1
    rho = rho_inf - product(2 * x.count, faded, over=[bias2])
    rectifier = product(rho - 4, rho - 2, rho_inf, over=[rho_inf - 4, rho_inf - 2, rho]).sqrt()

    plain = product(lr, first, over=[bias1])
    adaptive = product(lr, rectifier, bias2.sqrt(), first, over=[bias1, second.sqrt() + x.option("eps")])
    update = by_sign(rho - 5, negative=plain, zero=plain, positive=adaptive)
    return {
        "param": x.decay_and_descend(update) if decoupled else x.param - update,
        "exp_avg": first,
        "exp_avg_sq": second,
    }
