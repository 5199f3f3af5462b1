import itertools
import math

import numpy as np
import pytest
import torch

from truestep.verify import oracle
from truestep.verify.bounds import LIMIT, Precision, share

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


class Lion(torch.optim.Optimizer):
    def __init__(self, params, lr, betas, weight_decay, maximize=False, foreach=False):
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
    "lion": Lion,
}
SHARED = {
    "lr": [0.0, 1e-6, 1e-3, 0.03, 1.0, 10.0],
    "weight_decay": [0.0, 0.0, 1e-4, 0.1, 1.0],
    "maximize": [False, True],
}
EPS = [1e-12, 1e-8, 1e-6, 1e-3, 1.0]
ADAM = {
    "betas": list(itertools.product([0.0, 0.01, 0.3, 0.5, 0.9, 0.999], [0.0, 0.4, 0.95, 0.999, 0.99999])),
    "eps": EPS,
    "amsgrad": [False, True],
}
VARIANT = {"betas": ADAM["betas"], "eps": EPS, "decoupled_weight_decay": [False, True]}
CHOICES = {
    "adadelta": {"rho": [0.0, 0.2, 0.5, 0.9, 0.999, 1.0], "eps": EPS},
    "adagrad": {"lr_decay": [0.0, 1e-3, 0.7], "initial_accumulator_value": [0.0, 1e-7, 0.1], "eps": EPS},
    "adam": {**ADAM, "decoupled_weight_decay": [False, True]},
    "adamw": ADAM,
    "sgd": {"momentum": [0.0, 0.3, 0.9, 1.0], "dampening": [0.0, 0.1, 1.0], "nesterov": [False, True]},
    "adamax": {"betas": ADAM["betas"], "eps": EPS},
    "nadam": {**VARIANT, "momentum_decay": [0.0, 0.004, 0.7]},
    "radam": VARIANT,
    "rmsprop": {
        "alpha": [0.0, 0.3, 0.9, 0.99, 1.0],
        "eps": EPS,
        "momentum": [0.0, 0.0, 0.5, 0.9],
        "centered": [False, True],
    },
    "asgd": {"lambd": [0.0, 1e-4, 0.3], "alpha": [0.0, 0.75, 2.0], "t0": [0.0, 2.5, 1e6]},
    "rprop": {"etas": [(0.5, 1.2), (0.9, 3.3)], "step_sizes": [(1e-6, 50.0), (0.01, 0.3), (0.0, math.inf)]},
    "lion": {"betas": ADAM["betas"]},
}
STATE = {
    "adadelta": ["square_avg", "acc_delta"],
    "adagrad": ["sum"],
    "adam": ["exp_avg", "exp_avg_sq", "max_exp_avg_sq"],
    "adamw": ["exp_avg", "exp_avg_sq", "max_exp_avg_sq"],
    "sgd": ["momentum_buffer"],
    "adamax": ["exp_avg", "exp_inf"],
    "nadam": ["exp_avg", "exp_avg_sq"],
    "radam": ["exp_avg", "exp_avg_sq"],
    "rmsprop": ["square_avg", "grad_avg", "momentum_buffer"],
    "asgd": ["ax"],
    "rprop": ["prev", "step_size"],
    "lion": ["exp_avg"],
}
SIGNED = {"exp_avg", "momentum_buffer", "grad_avg", "ax", "prev"}
NEEDS = {"max_exp_avg_sq": "amsgrad", "grad_avg": "centered", "momentum_buffer": "momentum"}
SCALARS = {
    "nadam": {"mu_product": [0.2, 0.0, 1e-44, 1e-3, 0.9]},
    "asgd": {"eta": [0.07, 0.0, 1e-5, 3.0], "mu": [0.3, 1.0, 1.0, 0.7, 1e-6]},
}
DTYPES = ["float64", "float32", "float16", "bfloat16"]
HALVES = ["float16", "bfloat16"]
ORDINARY = {
    "lr": 0.1,
    "weight_decay": 0.0,
    "eps": 1e-3,
    "betas": (0.9, 0.999),
    "rho": 0.9,
    "lr_decay": 0.01,
    "initial_accumulator_value": 0.1,
    "momentum": 0.9,
    "dampening": 0.1,
    "momentum_decay": 0.004,
    "alpha": 0.75,
    "lambd": 0.05,
    "t0": 1.0,
    "etas": (0.5, 1.2),
    "step_sizes": (1e-3, 0.5),
}
# The bound's own float64 rounding is not part of the bound.
ONE = 1 + 1e-12


def rounded(values, dtype):
    return torch.as_tensor(values).to(getattr(torch, dtype)).double().numpy()


def state_keys(name, options, count):
    return [key for key in STATE[name] if count > 1 and (key not in NEEDS or options.get(NEEDS[key]))]


def draw(rng, name, dtype, size=257, decades=None):
    """The arguments of one step. Half the elements share a scale across arrays, so that terms cancel."""
    options = {key: values[rng.integers(len(values))] for key, values in {**SHARED, **CHOICES[name]}.items()}
    if options.get("nesterov"):
        options.update(dampening=0.0, momentum=options["momentum"] or 0.9)
    low, high = decades or ((-10, 2) if dtype == "float16" else (-8, 4))
    common = rng.uniform(low, high, size)

    def values():
        exponent = np.where(np.arange(size) % 2, common, rng.uniform(low, high, size))
        return rng.uniform(-1, 1, size) * 10.0**exponent * (rng.random(size) > 0.08)

    param = rounded(values() * np.where(rng.random(size) < 0.1, 1e-32, 1), dtype)
    cancelling = options["weight_decay"] * param * (1 if options["maximize"] else -1)
    grad = rounded(np.where(rng.random(size) < 0.03, cancelling, values()), dtype)
    count = int(rng.choice([1, 1, 2, 3, 17, 1000, 1_000_000]))
    keys = state_keys(name, options, count)
    state = {key: rounded(values() if key in SIGNED else values() ** 2, dtype) for key in keys}
    if count > 1:
        state |= {key: rounded(rng.choice(held), "float32") for key, held in SCALARS.get(name, {}).items()}
    return name, param, grad, state, options, count


def torch_step(case, dtype, **path):
    name, param, grad, state, options, count = case
    dtype = getattr(torch, dtype)
    tensor = torch.tensor(param, dtype=dtype)
    tensor.grad = torch.tensor(grad, dtype=dtype)
    known = {*SHARED, *CHOICES[name]} - ({"weight_decay"} if name == "rprop" else set())
    optimizer = CLASSES[name]([tensor], **{k: options[k] for k in options if k in known}, **path)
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
    after = torch_step((name, param, grad, state, options, count), "float32")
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


def shares(after, case, precision):
    expected = oracle.step(*case, precision)
    assert after.keys() == expected.keys()
    return np.concatenate([share(np.broadcast_to(after[k], case[1].shape), expected[k]) for k in expected])


def torch_shares(after, case, precision):
    """Leaves out the elements where torch's centered RMSprop takes the root of a negative variance."""
    used = shares(after, case, precision)
    if case[4].get("centered"):
        used = used[np.tile(~np.isnan(after["param"]), len(after))]
    return used


def peak(used):
    return np.fmax.reduce(used, initial=0.0)


HAND = [
    # The gradient is 2 + 0.5 * 2 = 3, and delta is sqrt(3 + 1) / sqrt(8 + 1) * 3 = 2.
    (
        "adadelta",
        {"lr": 0.25, "rho": 0.5, "eps": 1.0, "weight_decay": 0.5},
        {"square_avg": 7.0, "acc_delta": 3.0},
        2,
        {"param": 1.5, "square_avg": 8.0, "acc_delta": 3.5},
    ),
    ("adagrad", {"lr": 1.0, "eps": 1.0, "initial_accumulator_value": 5.0}, {}, 1, {"param": 1.5, "sum": 9.0}),
    # The learning rate is 3 / (1 + 4 * 0.5) = 1.
    ("adagrad", {"lr": 3.0, "eps": 1.0, "lr_decay": 0.5}, {"sum": 12.0}, 5, {"param": 1.6, "sum": 16.0}),
    ("adam", {"lr": 0.3, "eps": 1.0}, {}, 1, {"param": 1.8, "exp_avg": 0.2, "exp_avg_sq": 0.004}),
    # The corrected moments are 1.5 / 0.75 = 2 and 6.75 / 0.75 = 9.
    (
        "adam",
        {"lr": 1.0, "eps": 1.0, "betas": (0.5, 0.5), "amsgrad": True},
        {"exp_avg": 1.0, "exp_avg_sq": 2.0, "max_exp_avg_sq": 6.75},
        2,
        {"param": 1.5, "exp_avg": 1.5, "exp_avg_sq": 3.0, "max_exp_avg_sq": 6.75},
    ),
    (
        "adamw",
        {"lr": 0.3, "eps": 1.0, "weight_decay": 0.5, "maximize": True},
        {},
        1,
        {"param": 1.9, "exp_avg": -0.2, "exp_avg_sq": 0.004},
    ),
    ("sgd", {"momentum": 0.0, "weight_decay": 0.5, "maximize": True}, {}, 1, {"param": 2.1}),
    # A buffer starts undamped, however late it starts.
    ("sgd", {}, {}, 4, {"param": 1.8, "momentum_buffer": 2.0}),
    ("sgd", {}, {"momentum_buffer": 1.0}, 2, {"param": 1.73, "momentum_buffer": 2.7}),
    (
        "sgd",
        {"momentum": 0.5, "dampening": 0.0, "nesterov": True},
        {"momentum_buffer": 4.0},
        2,
        {"param": 1.6, "momentum_buffer": 4.0},
    ),
    # The corrected mean is 1.5 / 0.75 = 2, and the norm is max(0.5 * 8, 2 + 1).
    (
        "adamax",
        {"lr": 1.0, "eps": 1.0, "betas": (0.5, 0.5)},
        {"exp_avg": 1.0, "exp_inf": 8.0},
        2,
        {"param": 1.5, "exp_avg": 1.5, "exp_inf": 4.0},
    ),
    # Every mu is 0.25, so the blend is 0.75 * 2 / 0.75 + 0.25 * 1 / 0.9375 = 34 / 15.
    (
        "nadam",
        {"lr": 0.45, "eps": 1.0, "betas": (0.5, 0.5), "momentum_decay": 0.0},
        {},
        1,
        {"param": 1.66, "exp_avg": 1.0, "exp_avg_sq": 2.0, "mu_product": 0.25},
    ),
    ("radam", {}, {}, 1, {"param": 1.8, "exp_avg": 0.2, "exp_avg_sq": 0.004}),
    # This late, the corrections and the rectifier are 1.
    (
        "radam",
        {"lr": 1.0, "eps": 1.0, "betas": (0.5, 0.75)},
        {"exp_avg": 1.0, "exp_avg_sq": 4.0},
        1000,
        {"param": 1.5, "exp_avg": 1.5, "exp_avg_sq": 4.0},
    ),
    # The variance is 2 - 1, and the buffer is 0.9 * 10 + 2 / (1 + 1).
    (
        "rmsprop",
        {"alpha": 0.5, "eps": 1.0, "centered": True},
        {"momentum_buffer": 10.0},
        2,
        {"param": 1.0, "square_avg": 2.0, "grad_avg": 1.0, "momentum_buffer": 10.0},
    ),
    (
        "asgd",
        {"lr": 2.0, "lambd": 0.5, "alpha": 0.5},
        {"eta": 0.25, "mu": 0.5, "ax": 0.75},
        3,
        {"param": 1.25, "ax": 1.0, "eta": 1.0, "mu": 0.5},
    ),
    ("rprop", {"lr": 1.0}, {}, 1, {"param": 1.5, "prev": 2.0, "step_size": 0.5}),
    ("rprop", {}, {"prev": 1.0, "step_size": 0.25}, 2, {"param": 1.7, "prev": 2.0, "step_size": 0.3}),
    ("rprop", {}, {"prev": -1.0, "step_size": 0.25}, 2, {"param": 2.0, "prev": 0.0, "step_size": 0.125}),
    # The blend is -0.25, although the new momentum is positive.
    (
        "lion",
        {"betas": (0.75, 0.5), "weight_decay": 1.0},
        {"exp_avg": -1.0},
        2,
        {"param": 1.9, "exp_avg": 0.5},
    ),
]


@pytest.mark.parametrize(("name", "options", "state", "count", "expected"), HAND)
def test_values_worked_by_hand(name, options, state, count, expected):
    two = np.array([2.0])
    state = {key: np.array([value]) for key, value in state.items()}
    after = oracle.step(name, two, two, state, {**ORDINARY, **options}, count, Precision("float64"))
    assert {key: value.value.item() for key, value in after.items()} == pytest.approx(expected, rel=1e-12)


def test_every_name_is_tested():
    assert set(oracle.NAMES) == set(CLASSES) == {row[0] for row in HAND}


@pytest.mark.parametrize("foreach", [False, True])
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", oracle.NAMES)
def test_torch_is_within_the_bound(name, dtype, foreach):
    rng = np.random.default_rng(1)
    cases = [draw(rng, name, dtype) for _ in range(30)]
    if foreach and (name, dtype) == ("radam", "float16"):
        # There torch stores the inverse of its step size, which overflows or is 0 / 0, and is wrong.
        cases = [c for c in cases if c[4]["lr"] >= 0.03 and c[4]["eps"] >= 1e-3]
    precision = Precision(dtype, "each")
    used = np.concatenate([torch_shares(torch_step(c, dtype, foreach=foreach), c, precision) for c in cases])
    assert peak(used) <= ONE
    # In float64, Rprop's few operations are the oracle's own, to the bit.
    assert peak(used) > 0.3 or (name, dtype) == ("rprop", "float64")
    assert np.isnan(used).mean() <= {"float16": 0.3, "bfloat16": 0.001}.get(dtype, 0)


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("name", oracle.NAMES)
def test_a_float32_step_rounded_once_is_within_the_bound(name, dtype):
    rng = np.random.default_rng(2)
    cases = [draw(rng, name, dtype) for _ in range(30)]
    used = np.concatenate([torch_shares(once_step(c, dtype), c, Precision(dtype)) for c in cases])
    assert 0.9 < peak(used) <= ONE
    assert np.isnan(used).mean() <= (0.03 if dtype == "float16" else 0)  # Those that overflow.


@pytest.mark.parametrize(("dtype", "rounding"), [(d, "once") for d in DTYPES] + [(d, "each") for d in HALVES])
@pytest.mark.parametrize("name", oracle.NAMES)
def test_any_order_is_within_the_bound_through_underflow_and_overflow(name, dtype, rounding):
    rng = np.random.default_rng(3)
    precision = Precision(dtype, rounding)
    whole_range = {"float64": (-325, 150), "float16": (-9, 4.8)}.get(dtype, (-46, 38))
    for decades in [None, whole_range] * 12:
        case = draw(rng, name, dtype, decades=decades)
        assert peak(shares(reordered_step(case, precision, rng), case, precision)) <= ONE


def ordinary(name, dtype, count=3, **options):
    rng = np.random.default_rng(4)

    def values(exponent=1):
        return rounded((0.1 * rng.standard_normal(512)) ** exponent, dtype)

    options = {**ORDINARY, **options}
    state = {key: values(1 if key in SIGNED else 2) for key in state_keys(name, options, count)}
    if "grad_avg" in state:
        state["square_avg"] = rounded(state["square_avg"] + 2 * state["grad_avg"] ** 2, dtype)
    if count > 1:
        state |= {key: rounded(held[0], "float32") for key, held in SCALARS.get(name, {}).items()}
    return name, values(), values(), state, options, count


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("name", "asked", "done"),
    [
        ("adam", {"weight_decay": 0.01}, {"decoupled_weight_decay": True}),
        ("adam", {"weight_decay": 0.01, "decoupled_weight_decay": True}, {"decoupled_weight_decay": False}),
        ("adam", {}, {"eps": 0.0}),
        ("adam", {}, {"betas": (0.9, 0.99901)}),
        ("adamw", {"weight_decay": 0.01}, {"weight_decay": 0.0}),
        ("adadelta", {}, {"eps": 1.01e-3}),
        ("adadelta", {}, {"lr": 0.101}),
        ("adagrad", {}, {"lr_decay": 0.0}),
        ("sgd", {}, {"dampening": 0.0}),
        ("sgd", {"dampening": 0.0, "nesterov": True}, {"nesterov": False}),
        ("adamax", {}, {"eps": 0.0}),
        ("adamax", {}, {"count": 4}),
        ("adamax", {}, {"betas": (0.9, 0.99)}),
        ("nadam", {}, {"momentum_decay": 0.0041}),
        ("nadam", {}, {"count": 2}),
        ("nadam", {"weight_decay": 0.01}, {"decoupled_weight_decay": True}),
        ("radam", {"count": 5}, {"count": 6}),
        ("radam", {"count": 6}, {"count": 7}),
        ("radam", {"count": 100}, {"eps": 1e-3 * (1 - 0.999**100) ** 0.5}),
        ("radam", {"weight_decay": 0.01}, {"decoupled_weight_decay": True}),
        ("rmsprop", {}, {"eps": 0.0}),
        ("rmsprop", {"centered": True}, {"alpha": 0.751}),
        ("rmsprop", {}, {"momentum": 0.899}),
        ("asgd", {}, {"lambd": 0.0}),
        ("asgd", {}, {"alpha": 0.751}),
        ("asgd", {}, {"t0": 0.0}),
        ("rprop", {}, {"etas": (0.5, 1.21)}),
        ("rprop", {}, {"step_sizes": (0.0, 0.5)}),
        ("rprop", {"step_sizes": (1e-3, 0.01)}, {"step_sizes": (1e-3, 0.5)}),
        ("lion", {}, {"betas": (0.999, 0.999)}),
        ("lion", {}, {"maximize": True}),
        ("lion", {"weight_decay": 0.01}, {"weight_decay": 0.1}),
    ],
)
def test_a_mishandled_option_fails(name, asked, done, dtype):
    case = ordinary(name, dtype, **asked)
    wrong = ordinary(name, dtype, **{**asked, **done})
    after = once_step(wrong, dtype) if dtype in HALVES else torch_step(wrong, dtype)
    assert peak(shares(after, case, Precision(dtype))) > LIMIT


def first_step(name, grad, dtype="float32", state=None, count=1, **options):
    grad = rounded(np.array(grad), dtype)
    return oracle.step(
        name, np.ones_like(grad), grad, state or {}, {**ORDINARY, **options}, count, Precision(dtype)
    )


def test_lion_may_go_either_way_only_where_its_blend_cancels():
    state = {"exp_avg": np.array([-1.0, -1.0, 0.0])}
    param = first_step("lion", [9.0, 9.001, 0.0], state=state, count=2)["param"]
    assert all(share([seen, 0.9, 1.0], param).max() <= ONE for seen in (0.9, 1.0, 1.1))
    assert param.error[1:].max() < 1e-6


def test_rprop_may_miss_an_agreement_only_where_the_product_underflows():
    grad = [2.0**-80, 2.0**-70, 2.0**100]
    state = {"prev": np.array(grad), "step_size": np.full(3, 0.25)}
    size = first_step("rprop", grad, state=state, count=2)["step_size"]
    assert list(share(np.full(3, 0.25), size) <= ONE) == [True, False, False]
    assert share(np.full(3, 0.125), size).min() > LIMIT


@pytest.mark.parametrize(("beta2", "in_doubt"), [(2 / 3, True), (0.666666, False), (0.666667, False)])
def test_radam_may_take_either_branch_only_at_its_threshold(beta2, in_doubt):
    param = first_step("radam", [3.0], count=1000, betas=(0.9, beta2))["param"]
    assert np.isfinite(param.error)
    assert (param.error > 1e-6) == in_doubt


def test_a_variance_that_rounds_below_zero_must_not_give_nan():
    state = {"square_avg": np.array([1 - 2.0**-23]), "grad_avg": np.array([1.0])}
    param = first_step("rmsprop", [1.0], state=state, count=2, centered=True, momentum=0.0)["param"]
    assert share([1 - 0.1 / 1e-3], param) <= ONE
    assert share([math.nan], param) > LIMIT


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("name", "key"), [("nadam", "mu_product"), ("asgd", "eta"), ("asgd", "mu")])
def test_scalar_state_is_judged_as_float32(name, key, dtype):
    result = first_step(name, [1.0], dtype, count=4)[key]
    assert share(rounded(result.value, "float32"), result) <= ONE
    roundings = 4 if key == "eta" else 1  # It may be worked out in float32, too.
    assert share(result.value * (1 + roundings * 2.0**-21), result) > LIMIT


@pytest.mark.parametrize("name", SCALARS)
def test_a_result_can_be_the_next_state(name):
    state = {key: result.value for key, result in first_step(name, [1.0, 2.0]).items() if key != "param"}
    single = {key: value[0] if key in SCALARS[name] else value for key, value in state.items()}
    first, second = (first_step(name, [1.0, 2.0], state=each, count=2)["param"] for each in (state, single))
    assert list(first.value) == list(second.value)


ADAM_UPDATES = {
    "right": lambda m, v, b1, b2, eps: m / b1 / (np.sqrt(v / b2) + eps),
    "eps inside the root": lambda m, v, b1, b2, eps: m / b1 / np.sqrt(v / b2 + eps),
    "eps before the correction": lambda m, v, b1, b2, eps: m / b1 * b2**0.5 / (np.sqrt(v) + eps),
    "no first correction": lambda m, v, b1, b2, eps: m / (np.sqrt(v / b2) + eps),
    "no second correction": lambda m, v, b1, b2, eps: m / b1 / (np.sqrt(v) + eps),
    "count one too high": lambda m, v, b1, b2, eps: m / (0.1 + 0.9 * b1) / (np.sqrt(v / b2) + eps),
}


@pytest.mark.parametrize("rounding", ["once", "each"])
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("variant", ADAM_UPDATES)
def test_a_wrong_adam_formula_fails(variant, dtype, rounding):
    case = _, param, grad, _, _, _ = ordinary("adam", dtype, count=1, eps=0.01)
    m, v = (1 - 0.9) * grad, (1 - 0.999) * grad**2
    after = rounded(param - 0.1 * ADAM_UPDATES[variant](m, v, 1 - 0.9, 1 - 0.999, 0.01), dtype)
    used = peak(share(after, oracle.step(*case, Precision(dtype, rounding))["param"]))
    assert used <= ONE if variant == "right" else used > LIMIT


def test_one_minus_beta_taken_in_float32_fails():
    case = ordinary("adam", "float32", count=1)
    seen = (np.float32(1) - np.float32(0.999)) * case[2].astype(np.float32) ** 2
    assert peak(share(seen, oracle.step(*case, Precision("float32"))["exp_avg_sq"])) > LIMIT


@pytest.mark.parametrize("name", oracle.NAMES)
def test_truncation_to_bfloat16_fails(name):
    case = ordinary(name, "bfloat16")
    after = torch_step(case, "float32")
    tensors = {k: v.astype(np.float32) for k, v in after.items() if v.ndim}
    cut = after | {k: (v.view(np.uint32) & 0xFFFF0000).view(np.float32) for k, v in tensors.items()}
    assert peak(shares(cut, case, Precision("bfloat16"))) > LIMIT


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("name", oracle.NAMES)
def test_rounding_each_operation_does_not_pass_for_rounding_once(name, dtype):
    case = ordinary(name, dtype)
    assert peak(shares(torch_step(case, dtype), case, Precision(dtype, "once"))) > LIMIT


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", oracle.NAMES)
def test_zeros_can_be_judged(name, dtype):
    zeros = np.zeros(1)
    options = {**ORDINARY, "eps": 1e-12, "lr": 10.0, "initial_accumulator_value": 0.0}
    after = oracle.step(name, zeros, zeros, {}, options, 1, Precision(dtype))
    for result in (after[key] for key in after.keys() - {"exp_inf", "step_size", *SCALARS.get(name, {})}):
        assert result.value == 0
        assert result.error < 1e-25


@pytest.mark.parametrize("name", oracle.NAMES)
def test_a_gradient_that_is_not_finite_spoils_only_its_own_element(name):
    grad = np.array([math.nan, math.inf, -math.inf, 1.0])
    for key, result in oracle.step(name, np.ones(4), grad, {}, ORDINARY, 1, Precision("float32")).items():
        assert list(result.error == math.inf) == [key not in SCALARS.get(name, {})] * 3 + [False]


@pytest.mark.parametrize("shape", [(), (0,), (2, 0), (2, 3)])
@pytest.mark.parametrize("name", oracle.NAMES)
def test_results_have_the_shape_of_the_parameter(name, shape):
    after = oracle.step(name, np.ones(shape), np.ones(shape), {}, ORDINARY, 1, Precision("float32"))
    for result in after.values():
        assert result.value.shape == result.error.shape == shape


@pytest.mark.parametrize(
    ("name", "state", "count", "message"),
    [
        ("lamb", {}, 1, "no oracle"),
        ("asgd", {"mu": np.array([1.0, 0.5])}, 2, "single number"),
        ("sgd", {}, 0, "from 1"),
        ("adagrad", {"sum": np.ones(1)}, 2, "sum has"),
    ],
)
def test_bad_arguments_are_refused(name, state, count, message):
    with pytest.raises(ValueError, match=message):
        oracle.step(name, np.ones(2), np.ones(2), state, ORDINARY, count, Precision("float32"))
