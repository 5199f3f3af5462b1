"""The inputs on which the oracles are tested: options, tensors and state for one step."""

import itertools
import math

import numpy as np
import torch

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
