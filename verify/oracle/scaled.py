"""Algorithms that divide the gradient by the root of its accumulated squares."""

from __future__ import annotations

from truestep.verify.bounds import Bounded, average, product
from truestep.verify.oracle.inputs import Inputs


def adadelta(x: Inputs) -> dict[str, Bounded]:
    """Zeiler, "ADADELTA: An Adaptive Learning Rate Method" (2012), algorithm 1, with a learning rate."""
    rho, eps = x.options["rho"], x.option("eps")
    grad, acc_delta = x.penalized_grad(), x.held("acc_delta")
    square_avg = average(x.held("square_avg"), grad, rho, square=True)
    delta = product((acc_delta + eps).sqrt(), grad, over=[(square_avg + eps).sqrt()])
    return {
        "param": x.param - x.option("lr") * delta,
        "square_avg": square_avg,
        "acc_delta": average(acc_delta, delta, rho, square=True),
    }


def adagrad(x: Inputs) -> dict[str, Bounded]:
    """Duchi, Hazan and Singer, "Adaptive Subgradient Methods for Online Learning and Stochastic Optimization"
    (2011), the diagonal variant."""
    grad = x.penalized_grad()
    total = x.held("sum", x.options["initial_accumulator_value"]) + grad * grad
    lr = x.option("lr") / (1 + (x.count - 1) * x.option("lr_decay"))
    return {"param": x.param - product(lr, grad, over=[total.sqrt() + x.option("eps")]), "sum": total}


def rmsprop(x: Inputs) -> dict[str, Bounded]:
    """Tieleman and Hinton, "Neural Networks for Machine Learning", lecture 6.5 (2012). `centered` is from
    Graves, "Generating Sequences With Recurrent Neural Networks" (2013). As torch documents it, eps is added
    outside the root, and the learning rate stays outside the buffer."""
    alpha, lr, grad = x.options["alpha"], x.option("lr"), x.penalized_grad()
    second = average(x.held("square_avg"), grad, alpha, square=True)
    state = {"square_avg": second}
    if x.options.get("centered", False):
        mean = state["grad_avg"] = average(x.held("grad_avg"), grad, alpha)
        # Rounding can take a variance below zero, where torch's root is NaN.
        second = (second - mean * mean).maximum(0.0)
    divisor = second.sqrt() + x.option("eps")
    if x.options["momentum"] == 0:
        return {"param": x.param - product(lr, grad, over=[divisor]), **state}
    buffer = x.option("momentum") * x.held("momentum_buffer") + product(grad, over=[divisor])
    return {"param": x.param - lr * buffer, "momentum_buffer": buffer, **state}
