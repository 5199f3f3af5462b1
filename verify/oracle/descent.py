"""Algorithms whose step is linear in the gradient."""

from __future__ import annotations

from truestep.verify.bounds import Bounded, average, either, exact, filled, power, product, scalar, spread
from truestep.verify.oracle.inputs import SINGLE, Inputs


def sgd(x: Inputs) -> dict[str, Bounded]:
    """Sutskever, Martens, Dahl and Hinton, "On the importance of initialization and momentum in deep
    learning" (2013). As torch documents it, the learning rate stays outside the buffer, and the first buffer
    is the undamped gradient."""
    lr, momentum, grad = x.option("lr"), x.option("momentum"), x.penalized_grad()
    if x.options["momentum"] == 0:
        # Without momentum, a penalty and a decoupled decay are the same step.
        return {"param": either(x.param - lr * grad, x.decay_and_descend(lr * x.grad))}
    buffer = grad
    if "momentum_buffer" in x.state:
        buffer = momentum * x.held("momentum_buffer") + (1 - x.option("dampening")) * grad
    direction = grad + momentum * buffer if x.options.get("nesterov", False) else buffer
    return {"param": x.param - lr * direction, "momentum_buffer": buffer}


def asgd(x: Inputs) -> dict[str, Bounded]:
    """Polyak and Juditsky, "Acceleration of Stochastic Approximation by Averaging" (1992), with torch's
    schedules. A step uses the rate `eta` and the weight `mu` that the step before it left in the state."""
    lr, lambd, grad = x.option("lr"), x.option("lambd"), x.penalized_grad()
    eta = scalar(x.held_scalar("eta", x.options["lr"]))
    if "eta" not in x.state:
        eta = either(eta, scalar(float(filled((), x.options["lr"], SINGLE).value)))
    shrinkage, update = product(eta, lambd, x.param), eta * grad
    param = either(
        x.param * (1 - lambd * eta) - update,
        x.param - shrinkage - update,
        x.param - (shrinkage + update),
        x.param - eta * (grad + lambd * x.param),
        x.param - eta * (x.grad + (x.option("weight_decay") + lambd) * x.param),
    )
    # Each form carries all of param's error where mu is 1, so a plain copy is covered too.
    ax, mu = x.held("ax"), x.held_scalar("mu", 1.0)
    # torch's foreach path works the next rate out in float32, the type of its step count.
    base = 1 + product(lambd, lr, exact(x.count, SINGLE))
    slowing = spread(power(base, spread(x.option("alpha"), (), SINGLE)), (), SINGLE)
    return {
        "param": param,
        "ax": either(ax + mu * (param - ax), average(ax, param, 1 - mu)),
        "eta": x.kept_scalar(product(lr, over=[slowing])),
        "mu": x.kept_scalar(1 / (x.count - x.option("t0")).maximum(1.0)),
    }
