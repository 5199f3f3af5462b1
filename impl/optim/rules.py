"""Each optimizer's arithmetic, written once. All five back ends are lowered from these functions.

A rule is elementwise and knows nothing of devices, dtypes or lists. It returns the new state and then
the new parameter, which is the order in which back ends compute them.
"""

from truestep.impl.optim.graph import Node, Options, State, maximum, sqrt


def _descent_gradient(param: Node, grad: Node, h: Options, *, l2: bool = True) -> Node:
    """The gradient of what is minimised, with the L2 penalty."""
    if h.maximize:
        grad = -grad
    if l2 and h.weight_decay:
        grad = grad + h.weight_decay * param
    return grad


def adadelta(param: Node, grad: Node, state: State, h: Options) -> dict[str, Node]:
    """Zeiler 2012, arXiv:1212.5701, algorithm 1, with torch's learning rate on the update."""
    grad = _descent_gradient(param, grad, h)
    square_avg = h.rho * state["square_avg"] + (1 - h.rho) * grad * grad
    delta = sqrt(state["acc_delta"] + h.eps) / sqrt(square_avg + h.eps) * grad
    acc_delta = h.rho * state["acc_delta"] + (1 - h.rho) * delta * delta
    return {"square_avg": square_avg, "acc_delta": acc_delta, "param": param - h.lr * delta}


def adagrad(param: Node, grad: Node, state: State, h: Options) -> dict[str, Node]:
    """Duchi, Hazan and Singer 2011, JMLR 12, in its diagonal form, with torch's learning-rate decay."""
    grad = _descent_gradient(param, grad, h)
    total = state.get("sum", h.initial_accumulator_value) + grad * grad
    decayed_lr = h.lr / (1 + (h.step - 1) * h.lr_decay)
    return {"sum": total, "param": param - decayed_lr * grad / (sqrt(total) + h.eps)}


def adam(param: Node, grad: Node, state: State, h: Options) -> dict[str, Node]:
    """Kingma and Ba 2014, arXiv:1412.6980; AMSGrad, arXiv:1904.09237; AdamW, arXiv:1711.05101.

    As in torch, AMSGrad takes its maximum before the bias correction, and decoupled decay scales with lr.
    """
    grad = _descent_gradient(param, grad, h, l2=not h.decoupled_weight_decay)
    if h.decoupled_weight_decay and h.weight_decay:
        param = param * (1 - h.lr * h.weight_decay)
    exp_avg = h.beta1 * state["exp_avg"] + (1 - h.beta1) * grad
    second_moment = h.beta2 * state["exp_avg_sq"] + (1 - h.beta2) * grad * grad
    new = {"exp_avg": exp_avg, "exp_avg_sq": second_moment}
    if h.amsgrad:
        second_moment = new["max_exp_avg_sq"] = maximum(state["max_exp_avg_sq"], second_moment)
    step_size = h.lr / (1 - h.beta1**h.step)
    correction = 1 / sqrt(1 - h.beta2**h.step)
    return {**new, "param": param - step_size * exp_avg / (sqrt(second_moment) * correction + h.eps)}


def sgd(param: Node, grad: Node, state: State, h: Options) -> dict[str, Node]:
    """Momentum after Sutskever et al. 2013, ICML.

    As in torch, lr scales the update and not the buffer, and the buffer starts as the first gradient.
    """
    grad = _descent_gradient(param, grad, h)
    if not h.momentum:
        return {"param": param - h.lr * grad}
    velocity = grad
    if "momentum_buffer" in state:
        velocity = h.momentum * state["momentum_buffer"] + (1 - h.dampening) * grad
    direction = grad + h.momentum * velocity if h.nesterov else velocity
    return {"momentum_buffer": velocity, "param": param - h.lr * direction}
