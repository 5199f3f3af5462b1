"""Correct steps that share no code with the oracles: an optimizer's, and one evaluated in random order."""

import math

import numpy as np
import torch
from oracle_cases import CHOICES, HALVES, SHARED, rounded


class HomemadeLion(torch.optim.Optimizer):
    """torch.optim has no Lion. This one is written here, so it is weaker evidence than torch's classes."""

    def __init__(self, params, lr, betas, weight_decay, maximize=False):
        super().__init__(params, {"lr": lr, "betas": betas, "decay": weight_decay, "maximize": maximize})

    def step(self):
        (group,) = self.param_groups
        (param,), (beta1, beta2) = group["params"], group["betas"]
        grad = -param.grad if group["maximize"] else param.grad
        momentum = self.state[param].setdefault("exp_avg", torch.zeros_like(param))
        direction = (momentum * beta1).add(grad, alpha=1 - beta1).sign()
        param.mul_(1 - group["lr"] * group["decay"]).sub_(direction, alpha=group["lr"])
        momentum.lerp_(grad, 1 - beta2)


CLASSES = {
    "adadelta": torch.optim.Adadelta,
    "adagrad": torch.optim.Adagrad,
    "adam": torch.optim.Adam,
    "adamw": torch.optim.AdamW,
    "sgd": torch.optim.SGD,
    "adamax": torch.optim.Adamax,
    "nadam": torch.optim.NAdam,
    "radam": torch.optim.RAdam,
    "rmsprop": torch.optim.RMSprop,
    "asgd": torch.optim.ASGD,
    "rprop": torch.optim.Rprop,
    "lion": HomemadeLion,
}


def optimizer_step(case, dtype, **flags):
    """One step by the class in CLASSES."""
    name, param, grad, state, options, count = case
    dtype = getattr(torch, dtype)
    tensor = torch.tensor(param, dtype=dtype)
    tensor.grad = torch.tensor(grad, dtype=dtype)
    known = {*SHARED, *CHOICES[name]} - ({"weight_decay"} if name == "rprop" else set())
    optimizer = CLASSES[name]([tensor], **{k: options[k] for k in options if k in known}, **flags)
    if state:
        optimizer.state[tensor] = {
            key: torch.tensor(value, dtype=dtype if value.ndim else torch.float32)
            for key, value in state.items()
        }
        optimizer.state[tensor]["step"] = torch.tensor(count - 1.0)
    optimizer.step()
    after = {"param": tensor, **optimizer.state[tensor]}
    return {key: value.double().numpy() for key, value in after.items() if key != "step"}


def stored(after, dtype):
    return {key: rounded(value, dtype if value.ndim else "float32") for key, value in after.items()}


def once_step(case, dtype):
    """A float32 step whose outputs are rounded to `dtype`."""
    name, param, grad, state, options, count = case
    if name == "adagrad" and not state:
        state = {"sum": rounded(np.full(param.shape, options["initial_accumulator_value"]), dtype)}
    after = optimizer_step((name, param, grad, state, options, count), "float32")
    return stored(after, dtype)


def reordered_step(case, precision, rng):
    """A correct step in which each expression is evaluated in an order chosen at random."""
    name, param, grad, state, options, count = case
    working = "float32" if precision.rounding == "once" and precision.dtype in HALVES else precision.dtype

    def cast(x):
        return torch.tensor(x, dtype=torch.float64).to(getattr(torch, working))

    def pick(*forms):
        return forms[rng.integers(len(forms))]

    def held(key, initial=0.0):
        return cast(state.get(key, rounded(np.full(param.shape, initial), precision.dtype)))

    def mean(old, new, decay, square=False):
        w, x = cast(1 - decay), new * new if square else new
        forms = [cast(decay) * old + w * x, old + w * (x - old)]
        forms += [x - (1 - w) * (x - old)] * bool(w >= 0.5)
        forms += [cast(decay) * old + w * new * new] * square
        return pick(*forms)

    def scaled(s, a, b):
        return pick(s * a / b, s * (a / b), s / b * a, s * a * b.reciprocal())

    def decayed(update):
        return pick(
            p * cast(1 - lr * wd) - update,
            p - cast(lr * wd) * p - update,
            p - (cast(wd) * p * cast(lr) + update),
        )

    lr, wd, eps = options["lr"], options["weight_decay"], options.get("eps", 0.0)
    p, raw = cast(param), cast(-grad if options["maximize"] else grad)
    decoupled = name in ("adamw", "lion", "rprop") or options.get("decoupled_weight_decay")
    g = raw if decoupled else raw + cast(wd) * p
    if name == "adadelta":
        v = mean(held("square_avg"), g, options["rho"], True)
        delta = scaled((held("acc_delta") + cast(eps)).sqrt(), g, (v + cast(eps)).sqrt())
        u = mean(held("acc_delta"), delta, options["rho"], True)
        after = {"param": p - cast(lr) * delta, "square_avg": v, "acc_delta": u}
    elif name == "adagrad":
        total = held("sum", options["initial_accumulator_value"]) + g * g
        rate = cast(lr / (1 + (count - 1) * options["lr_decay"]))
        after = {"param": p - scaled(rate, g, total.sqrt() + cast(eps)), "sum": total}
    elif name == "sgd" and options["momentum"] == 0:
        after = {"param": pick(p - cast(lr) * g, decayed(cast(lr) * raw))}
    elif name == "sgd":
        mu = cast(options["momentum"])
        buffer = mu * held("momentum_buffer") + cast(1 - options["dampening"]) * g if state else g
        direction = g + mu * buffer if options["nesterov"] else buffer
        after = {"param": p - cast(lr) * direction, "momentum_buffer": buffer}
    elif name == "rmsprop":
        v = mean(held("square_avg"), g, options["alpha"], True)
        after = {"square_avg": v}
        if options["centered"]:
            m = after["grad_avg"] = mean(held("grad_avg"), g, options["alpha"])
            v = (v - m * m).clamp(min=0)
        after["param"] = p - scaled(cast(lr), g, v.sqrt() + cast(eps))
        if options["momentum"]:
            buffer = cast(options["momentum"]) * held("momentum_buffer") + g / (v.sqrt() + cast(eps))
            after |= {"param": p - cast(lr) * buffer, "momentum_buffer": buffer}
    elif name == "asgd":
        eta, mu = float(state.get("eta", pick(lr, np.float32(lr)))), float(state.get("mu", 1))
        lambd, ax = options["lambd"], held("ax")
        new = pick(p * cast(1 - lambd * eta) - cast(eta) * g, p - cast(eta) * (raw + cast(wd + lambd) * p))
        after = {
            "param": new,
            "ax": pick(ax + cast(mu) * (new - ax), new if mu == 1 else mean(ax, new, 1 - mu)),
            "eta": np.array(lr * (1 + lr * count * lambd) ** -options["alpha"]),
            "mu": np.array(1 / max(1, count - options["t0"])),
        }
    elif name == "rprop":
        agreement = pick(held("prev") * g, held("prev").sign() * g.sign())
        size = pick(held("step_size", lr), cast(state.get("step_size", np.full(param.shape, lr))))
        shrunk, grown = (size * cast(eta) for eta in options["etas"])
        size = shrunk.where(agreement < 0, grown.where(agreement > 0, size))
        size = size.clamp(*map(cast, options["step_sizes"]))
        g = g.where(agreement >= 0, 0)
        used = pick(size, cast(rounded(size, precision.dtype)))
        after = {"param": (p - g.sign() * used).where(g != 0, p), "prev": g, "step_size": size}
    elif name == "lion":
        blend, m = (mean(held("exp_avg"), g, beta) for beta in options["betas"])
        new = pick(decayed(cast(lr) * blend.sign()), p - cast(lr) * (blend.sign() + cast(wd) * p))
        after = {"param": new, "exp_avg": m}
    elif name == "adamax":
        beta1, beta2 = options["betas"]
        m, u = mean(held("exp_avg"), g, beta1), (cast(beta2) * held("exp_inf")).maximum(g.abs() + cast(eps))
        bias1 = 1 - beta1**count
        update = pick(scaled(cast(lr / bias1), m, u), scaled(cast(lr), m / cast(bias1), u))
        after = {"param": p - update, "exp_avg": m, "exp_inf": u}
    else:
        beta1, beta2 = options["betas"]
        m, v = mean(held("exp_avg"), g, beta1), mean(held("exp_avg_sq"), g, beta2, True)
        after = {"exp_avg": m, "exp_avg_sq": v}
        if options.get("amsgrad"):
            v = after["max_exp_avg_sq"] = v.maximum(held("max_exp_avg_sq"))
        bias1, bias2 = 1 - beta1**count, 1 - beta2**count
        root = pick(v.sqrt() / cast(bias2**0.5), v.sqrt() * cast(1 / bias2**0.5), (v / cast(bias2)).sqrt())
        update = pick(
            scaled(cast(lr / bias1), m, root + cast(eps)),
            scaled(cast(lr), m / cast(bias1), root + cast(eps)),
            scaled(cast(lr * bias2**0.5 / bias1), m, v.sqrt() + cast(eps * bias2**0.5)),
        )
        if name == "nadam":
            mu, ahead = (
                beta1 * (1 - 0.96 ** (t * options["momentum_decay"]) / 2) for t in (count, count + 1)
            )
            total = after["mu_product"] = np.array(state.get("mu_product", 1.0) * mu)
            total = float(pick(total, np.float32(total)))
            a, b = (1 - mu) / (1 - total), ahead / (1 - total * ahead)
            update = pick(
                scaled(cast(lr), cast(a) * g + cast(b) * m, root + cast(eps)),
                (cast(lr * a) * g + cast(lr * b) * m) / (root + cast(eps)),
                scaled(cast(lr * bias2**0.5), cast(a) * g + cast(b) * m, v.sqrt() + cast(eps * bias2**0.5)),
            )
        elif name == "radam":
            limit = (1 + beta2) / (1 - beta2)
            rho = limit - 2 * count * beta2**count / bias2
            update = cast(lr / bias1) * m
            if rho > 5:
                r = math.sqrt(bias2 * (rho - 4) / (limit - 4) * (rho - 2) / (limit - 2) * limit / rho)
                update = scaled(*pick((cast(lr * r / bias1), m), (cast(r), update)), v.sqrt() + cast(eps))
        after["param"] = decayed(update) if decoupled else p - update
    return stored(after, precision.dtype)
