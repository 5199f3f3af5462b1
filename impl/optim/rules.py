"""Each optimizer's arithmetic, written once. All five back ends are lowered from these functions.

A rule knows nothing of devices, dtypes or lists. It returns the new state and the new
parameter, in the order in which back ends compute them.
"""

import math

from truestep.impl.compiler.graph import Node, maximum, sqrt, stored, where
from truestep.impl.compiler.tracing import Options, State


def _descent_gradient(param: Node, grad: Node, h: Options, *, l2: bool = True) -> Node:
    """The gradient of what is minimised, with the L2 penalty."""
    if h.maximize:
        grad = -grad
    if l2 and h.weight_decay:
        grad = grad + h.weight_decay * param
    return grad


def _decayed(param: Node, h: Options) -> Node:
    return param * (1 - h.lr * h.weight_decay) if h.weight_decay else param


def _moments(param: Node, grad: Node, state: State, h: Options) -> tuple[Node, Node, Node, Node]:
    """What Adam's variants share: the parameter and gradient after weight decay, and both new moments."""
    grad = _descent_gradient(param, grad, h, l2=not h.decoupled_weight_decay)
    if h.decoupled_weight_decay:
        param = _decayed(param, h)
    new = _averages(grad, state, h.beta1, h.beta2)
    return param, grad, new["exp_avg"], new["exp_avg_sq"]


def _averages(grad: Node, state: State, beta1: Node, beta2: Node) -> dict[str, Node]:
    return {
        "exp_avg": beta1 * state["exp_avg"] + (1 - beta1) * grad,
        "exp_avg_sq": beta2 * state["exp_avg_sq"] + (1 - beta2) * grad * grad,
    }


def _corrected_root(exp_avg_sq: Node, h: Options) -> Node:
    correction = 1 / sqrt(1 - h.beta2**h.step)
    root: Node = sqrt(exp_avg_sq) * correction + h.eps
    return root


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
    param, grad, exp_avg, second_moment = _moments(param, grad, state, h)
    new = {"exp_avg": exp_avg, "exp_avg_sq": second_moment}
    if h.amsgrad:
        second_moment = new["max_exp_avg_sq"] = maximum(state["max_exp_avg_sq"], second_moment)
    step_size = h.lr / (1 - h.beta1**h.step)
    correction = 1 / sqrt(1 - h.beta2**h.step)
    return {**new, "param": param - step_size * exp_avg / (sqrt(second_moment) * correction + h.eps)}


def adamax(param: Node, grad: Node, state: State, h: Options) -> dict[str, Node]:
    """Kingma and Ba 2014, algorithm 2, with torch's eps on the gradient's size."""
    grad = _descent_gradient(param, grad, h)
    exp_avg = h.beta1 * state["exp_avg"] + (1 - h.beta1) * grad
    exp_inf = maximum(h.beta2 * state["exp_inf"], abs(grad) + h.eps)
    rate = h.lr / (1 - h.beta1**h.step)
    return {"exp_avg": exp_avg, "exp_inf": exp_inf, "param": param - rate * exp_avg / exp_inf}


def ademamix(param: Node, grad: Node, state: State, h: Options) -> dict[str, Node]:
    """Pagliardini, Ablin and Grangier 2024, arXiv:2409.03137, with its schedules for alpha and beta3."""
    grad = _descent_gradient(param, grad, h, l2=False)
    alpha = h.alpha * (h.step / h.t_alpha).minimum(1) if h.t_alpha else h.alpha
    beta3 = h.beta3
    if h.t_beta3 and h.beta3:  # The half-life grows linearly, from beta1's to beta3's.
        share, first = (h.step / h.t_beta3).minimum(1), 1 / h.beta1.log() if h.beta1 else 0
        beta3 = (1 / ((1 - share) * first + share / h.beta3.log())).exp().minimum(h.beta3)
    new = _averages(grad, state, h.beta1, h.beta2)
    slow = new["exp_avg_slow"] = beta3 * state["exp_avg_slow"] + (1 - beta3) * grad
    mixed = h.lr / (1 - h.beta1**h.step) * new["exp_avg"] + h.lr * alpha * slow
    return {**new, "param": _decayed(param, h) - mixed / _corrected_root(new["exp_avg_sq"], h)}


def asgd(param: Node, grad: Node, state: State, h: Options) -> dict[str, Node]:
    """Polyak and Juditsky 1992. As in torch, a step uses the eta and mu that the one before it left."""
    grad = _descent_gradient(param, grad, h)
    eta, mu = state.scalar("eta", h.lr), state.scalar("mu", 1)
    param = param * (1 - h.lambd * eta) - eta * grad
    return {
        "eta": h.lr / (1 + h.lambd * h.lr * h.step) ** h.alpha,
        "mu": 1 / maximum(h.step - h.t0, 1),
        "param": param,
        "ax": state["ax"].lerp(param, mu),
    }


def cautious_adamw(param: Node, grad: Node, state: State, h: Options) -> dict[str, Node]:
    """Liang et al. 2024, arXiv:2411.16085, with timm's floor on the share of the elements that move."""
    grad = _descent_gradient(param, grad, h, l2=False)
    new = _averages(grad, state, h.beta1, h.beta2)
    agrees = where(new["exp_avg"].sign() * grad > 0, 1, 0)  # The product of the two could underflow.
    rate = h.lr / (1 - h.beta1**h.step) / maximum(agrees.mean(), 1e-3)
    update = new["exp_avg"] * agrees / _corrected_root(new["exp_avg_sq"], h)
    return {**new, "param": _decayed(param, h) - rate * update}


def lamb(param: Node, grad: Node, state: State, h: Options) -> dict[str, Node]:
    """You et al. 2019, arXiv:1904.00962, algorithm 2. As in timm, a group without decay takes Adam's step."""
    grad = _descent_gradient(param, grad, h, l2=False)
    new = _averages(grad, state, h.beta1, h.beta2)
    update = 1 / (1 - h.beta1**h.step) * new["exp_avg"] / _corrected_root(new["exp_avg_sq"], h)
    if h.weight_decay:
        update = update + h.weight_decay * param
    rate = h.lr
    if h.weight_decay or h.always_adapt:
        param_norm, update_norm = param.norm(), update.norm()
        defined = param_norm.minimum(update_norm) > 0
        trust = where(defined, param_norm, 1) / where(defined, update_norm, 1)
        rate = h.lr * (trust.minimum(1) if h.trust_clip else trust)
    return {**new, "param": param - rate * update}


def lion(param: Node, grad: Node, state: State, h: Options) -> dict[str, Node]:
    """Chen et al. 2023, arXiv:2302.06675, algorithm 2."""
    grad = _descent_gradient(param, grad, h, l2=False)
    blend = h.beta1 * state["exp_avg"] + (1 - h.beta1) * grad
    return {
        "param": _decayed(param, h) - h.lr * blend.sign(),
        "exp_avg": h.beta2 * state["exp_avg"] + (1 - h.beta2) * grad,
    }


def nadam(param: Node, grad: Node, state: State, h: Options) -> dict[str, Node]:
    """Dozat 2016, ICLR workshop, with torch's momentum schedule and its rounding of their product."""
    param, grad, exp_avg, exp_avg_sq = _moments(param, grad, state, h)
    mu, next_mu = (h.beta1 * (1 - 0.5 * 0.96 ** (t * h.momentum_decay)) for t in (h.step, h.step + 1))
    mu_product = stored(state.scalar("mu_product", 1) * stored(mu))
    grad_rate = h.lr * (1 - mu) / (1 - mu_product)
    momentum_rate = h.lr * next_mu / (1 - mu_product * next_mu)
    divisor = sqrt(exp_avg_sq) * (1 / sqrt(1 - h.beta2**h.step)) + h.eps
    return {
        "mu_product": mu_product,
        "exp_avg": exp_avg,
        "exp_avg_sq": exp_avg_sq,
        "param": param - grad_rate * grad / divisor - momentum_rate * exp_avg / divisor,
    }


def radam(param: Node, grad: Node, state: State, h: Options) -> dict[str, Node]:
    """Liu et al. 2019, arXiv:1908.03265, algorithm 2, with torch's threshold of 5."""
    param, grad, exp_avg, exp_avg_sq = _moments(param, grad, state, h)
    faded = h.beta2**h.step
    limit = 2 / (1 - h.beta2) - 1
    rho = limit - 2 * h.step * faded / (1 - faded)
    adaptive = rho > 5
    rho, limit = maximum(rho, 5), maximum(limit, 5)  # The branch that is not taken must have a value too.
    rectifier = sqrt((1 - faded) * (rho - 4) * (rho - 2) * limit / ((limit - 4) * (limit - 2) * rho))
    rate = h.lr / (1 - h.beta1**h.step) * where(adaptive, rectifier, 1)
    # Until then the divisor is 0 + 1. Only scalars choose, so no back end needs a branch.
    cap, floor = where(adaptive, math.inf, 0), where(adaptive, h.eps, 1)
    divisor = sqrt(exp_avg_sq).minimum(cap) + floor
    return {"exp_avg": exp_avg, "exp_avg_sq": exp_avg_sq, "param": param - rate * exp_avg / divisor}


def rmsprop(param: Node, grad: Node, state: State, h: Options) -> dict[str, Node]:
    """Tieleman and Hinton 2012, lecture 6.5; centered after Graves 2013, arXiv:1308.0850."""
    grad = _descent_gradient(param, grad, h)
    variance = h.alpha * state["square_avg"] + (1 - h.alpha) * grad * grad
    new = {"square_avg": variance}
    if h.centered:
        mean = new["grad_avg"] = h.alpha * state["grad_avg"] + (1 - h.alpha) * grad
        variance = maximum(variance - mean * mean, 0)  # With a steady gradient it can round below zero.
    direction = grad / (sqrt(variance) + h.eps)
    if h.momentum:
        direction = new["momentum_buffer"] = h.momentum * state["momentum_buffer"] + direction
    return {**new, "param": param - h.lr * direction}


def rprop(param: Node, grad: Node, state: State, h: Options) -> dict[str, Node]:
    """Riedmiller and Braun 1993. As in torch, an element whose gradient turns rests for a step."""
    grad = _descent_gradient(param, grad, h, l2=False)
    (shrink, grow), (least, most) = h.etas, h.step_sizes
    agreement = state["prev"].sign() * grad  # The product of two gradients could underflow.
    turned = agreement < 0
    factor = where(turned, shrink, where(agreement > 0, grow, 1))
    step_size = (state.get("step_size", h.lr) * factor).clamp(least, most)
    prev = where(turned, 0, grad)
    return {"step_size": step_size, "prev": prev, "param": param - prev.sign() * step_size}


def schedule_free_adamw(param: Node, grad: Node, state: State, h: Options) -> dict[str, Node]:
    """Defazio et al. 2024, arXiv:2405.15682, algorithm 1. The parameter is y, and x is not stored.

    As in its authors' package, the average is weighted by the largest rate so far.
    """
    grad = _descent_gradient(param, grad, h, l2=False)
    lr = h.lr * (h.step / h.warmup_steps).minimum(1) if h.warmup_steps else h.lr
    lr_max = maximum(state.scalar("lr_max", 0), lr)
    weight = h.step**h.r * lr_max**h.weight_lr_power
    weight_sum = state.scalar("weight_sum", 0) + weight
    share = weight / where(weight_sum > 0, weight_sum, 1)
    z = state.get("z", param)
    exp_avg_sq = h.beta2 * state["exp_avg_sq"] + (1 - h.beta2) * grad * grad
    update = grad / _corrected_root(exp_avg_sq, h)
    if h.weight_decay:
        update = update + h.weight_decay * param
    return {
        "lr_max": lr_max,
        "weight_sum": weight_sum,
        "exp_avg_sq": exp_avg_sq,
        "param": param.lerp(z, share) - lr * (1 - h.beta1 * (1 - share)) * update,
        "z": z - lr * update,
    }


def sparse_adam(param: Node, grad: Node, state: State, h: Options) -> dict[str, Node]:
    """Adam as in section 2 of its paper, with eps added before the bias correction."""
    grad = _descent_gradient(param, grad, h, l2=False)
    first = state["exp_avg"].lerp(grad, 1 - h.beta1)
    second = state["exp_avg_sq"].lerp(grad * grad, 1 - h.beta2)
    rate = h.lr * sqrt(1 - h.beta2**h.step) / (1 - h.beta1**h.step)
    return {"exp_avg": first, "exp_avg_sq": second, "param": param - rate * first / (sqrt(second) + h.eps)}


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


def stable_adamw(param: Node, grad: Node, state: State, h: Options) -> dict[str, Node]:
    """Wortsman et al. 2023, arXiv:2304.13013, algorithm 2. The bias correction is in the betas."""
    grad = _descent_gradient(param, grad, h, l2=False)
    beta1, beta2 = ((beta - beta**h.step) / (1 - beta**h.step) for beta in (h.beta1, h.beta2))
    new = _averages(grad, state, beta1, beta2)
    mean_square = (grad * grad / maximum(new["exp_avg_sq"], h.eps * h.eps)).mean()
    rate = h.lr / sqrt(maximum(mean_square, 1))
    if h.weight_decay:
        param = param * (1 - rate * h.weight_decay)
    return {**new, "param": param - rate * new["exp_avg"] / (sqrt(new["exp_avg_sq"]) + h.eps)}
