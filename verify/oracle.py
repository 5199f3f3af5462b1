"""One optimizer step in float64, with a bound on how far a correct implementation can be from it.

The algorithms follow their papers and, for the options that the papers lack, the algorithm boxes in
torch.optim's documentation. Nothing here is shared with the optimizers that it judges.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from truestep.verify.bounds import (
    Array,
    Bounded,
    Precision,
    average,
    either,
    exact,
    filled,
    power,
    product,
    scalar,
)


@dataclass(frozen=True)
class _Inputs:
    param: Bounded
    grad: Bounded  # already negated under `maximize`
    state: Mapping[str, Array]
    options: Mapping[str, Any]
    count: int
    precision: Precision

    def held(self, key: str, initial: float = 0.0) -> Bounded:
        """A state tensor, or its initial value if the subject has none yet."""
        if key in self.state:
            return exact(self.state[key], self.precision)
        return filled(self.param.value.shape, initial, self.precision)

    def option(self, key: str) -> Bounded:
        return scalar(self.options[key])

    def penalized_grad(self) -> Bounded:
        """The gradient with weight decay as an L2 penalty."""
        if self.options["weight_decay"] == 0:
            return self.grad
        return self.grad + self.option("weight_decay") * self.param

    def decay_and_descend(self, update: Bounded) -> Bounded:
        """`param - lr * weight_decay * param - update`, however it is grouped."""
        if self.options["weight_decay"] == 0:
            return self.param - update
        lr, decay = self.option("lr"), self.option("weight_decay")
        shrinkage = product(lr, decay, self.param)
        return either(
            self.param * (1 - lr * decay) - update,
            self.param - shrinkage - update,
            self.param - (shrinkage + update),
        )


def _adadelta(x: _Inputs) -> dict[str, Bounded]:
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


def _adagrad(x: _Inputs) -> dict[str, Bounded]:
    """Duchi, Hazan and Singer, "Adaptive Subgradient Methods for Online Learning and Stochastic Optimization"
    (2011), the diagonal variant."""
    grad = x.penalized_grad()
    total = x.held("sum", x.options["initial_accumulator_value"]) + grad * grad
    lr = x.option("lr") / (1 + (x.count - 1) * x.option("lr_decay"))
    return {"param": x.param - product(lr, grad, over=[total.sqrt() + x.option("eps")]), "sum": total}


def _adam(x: _Inputs, decoupled: bool = False) -> dict[str, Bounded]:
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


def _adamw(x: _Inputs) -> dict[str, Bounded]:
    """Loshchilov and Hutter, "Decoupled Weight Decay Regularization" (2019), algorithm 2. As torch documents
    it, the decay is scaled by the learning rate."""
    return _adam(x, decoupled=True)


def _sgd(x: _Inputs) -> dict[str, Bounded]:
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


_ALGORITHMS: dict[str, Callable[[_Inputs], dict[str, Bounded]]] = {
    "adadelta": _adadelta,
    "adagrad": _adagrad,
    "adam": _adam,
    "adamw": _adamw,
    "sgd": _sgd,
}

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
    """
    if name not in _ALGORITHMS:
        raise ValueError(f"no oracle for {name!r}; there is one for {', '.join(NAMES)}")
    if count < 1:
        raise ValueError(f"steps are counted from 1, not {count}")
    for key, array in {"grad": grad, **state}.items():
        if np.shape(array) != np.shape(param):
            raise ValueError(f"{key} has shape {np.shape(array)}, but param has shape {np.shape(param)}")
    gradient = exact(grad, precision)
    if options.get("maximize", False):
        gradient = -gradient
    inputs = _Inputs(exact(param, precision), gradient, state, options, count, precision)
    return {key: result.stored() for key, result in _ALGORITHMS[name](inputs).items()}
