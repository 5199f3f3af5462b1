"""The oracles beyond the classic twelve, and clipping: against values worked by hand, and torch's classes."""

import math

import numpy as np
import pytest
import torch

from truestep.verify import oracle
from truestep.verify.bounds import LIMIT, Precision, exact, share
from truestep.verify.oracle import averaged

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

DOUBLE = Precision("float64")
ONE = 1 + 1e-12
PLAIN = {"lr": 1.0, "betas": (0.5, 0.5), "eps": 1.0, "weight_decay": 0.0}
LAMB = {**PLAIN, "eps": 0.0, "trust_clip": False, "always_adapt": True}
MIX = {**PLAIN, "betas": (0.5, 0.5, 0.75), "alpha": 4.0, "t_alpha": None, "t_beta3": None}
FREE = {**PLAIN, "warmup_steps": 0, "r": 0.0, "weight_lr_power": 2.0}
FACTOR = {"lr": 0.5, "beta2_decay": -1.0, "eps": (None, 1e-3), "d": 1.0, "weight_decay": 0.0}
MUON = {
    "lr": 0.1,
    "weight_decay": 0.1,
    "momentum": 0.95,
    "nesterov": True,
    "eps": 1e-7,
    "ns_coefficients": (3.4445, -4.775, 2.0315),
    "ns_steps": 5,
    "adjust_lr_fn": None,
}

# The name, options, parameter, gradient, state and count, and then the results that are checked.
HAND = [
    # The update is (1, 1, 1, -1), whose norm is 2. The parameter's is 6.
    ("lamb", LAMB, [3, 3, 3, 3], [1, 2, 3, -4], {}, 1, {"param": [0, 0, 0, 6]}),
    ("lamb", {**LAMB, "trust_clip": True}, [3, 3], [1, -4], {}, 1, {"param": [2, 4]}),
    ("lamb", {**LAMB, "always_adapt": False}, [3, 3], [1, -4], {}, 1, {"param": [2, 4]}),
    ("lamb", LAMB, [0, 0], [1, -4], {}, 1, {"param": [-1, 1]}),
    # With the decay the update is (4, 3), as long as the parameter.
    ("lamb", {**LAMB, "weight_decay": 1.0}, [3, 4], [1, -1], {}, 1, {"param": [-1, 1]}),
    ("lamb", {**LAMB, "max_grad_norm": 1.0}, [1, 1], [3, 4], {}, 1, {"exp_avg": [0.3, 0.4]}),
    # Both betas are 3/7 by now. The gradient's square is 49 / 28 of its average, so the rate is 2.
    (
        "stable_adamw",
        {**PLAIN, "lr": 7**0.5, "eps": 0.0, "weight_decay": 0.25},
        [4],
        [7],
        {"exp_avg": [7], "exp_avg_sq": [0]},
        3,
        {"param": [2 - 7**0.5], "exp_avg": [7], "exp_avg_sq": [28]},
    ),
    ("stable_adamw", PLAIN, [2, 2], [3, 0], {}, 1, {"param": [1.25, 2], "exp_avg_sq": [9, 0]}),
    # One element in four agrees with its gradient. Its corrected moments are 2 and 4.
    (
        "cautious_adamw",
        {**PLAIN, "lr": 0.75, "weight_decay": 1.0},
        [4, 4, 4, 4],
        [2, 2, 0, -2],
        {"exp_avg": [1, -3, 1, 4], "exp_avg_sq": [2, 2, 2, 2]},
        2,
        {"param": [-1, 1, 1, 1], "exp_avg": [1.5, -0.5, 0.5, 1]},
    ),
    ("cautious_adamw", PLAIN, [0] * 2000, [1] + [0] * 1999, {}, 1, {"param": [-500] + [0] * 1999}),
    # The numerator is 2 + 4 * 0.5.
    (
        "ademamix",
        {**MIX, "weight_decay": 0.5},
        [2],
        [2],
        {},
        1,
        {"param": [1 - 4 / 3], "exp_avg_slow": [0.5]},
    ),
    # Half way from a half-life of 1 to one of 3, the slow beta is sqrt(1/2). alpha is 1.
    (
        "ademamix",
        {**MIX, "betas": (0.5, 0.5, 0.5 ** (1 / 3)), "t_alpha": 4, "t_beta3": 2},
        [0],
        [2],
        {},
        1,
        {"param": [-(4 - 2**0.5) / 3], "exp_avg_slow": [2 - 2**0.5]},
    ),
    ("schedule_free_adamw", FREE, [2], [1], {}, 1, {"param": [1.5], "z": [1.5], "weight_sum": [1]}),
    # x is 3 and the rate 1/2. The weight is 2 * 1/4, so x goes a quarter of the way to z = 0, to 2.25.
    (
        "schedule_free_adamw",
        {**FREE, "warmup_steps": 4, "r": 1.0, "weight_decay": 0.75},
        [2],
        [1],
        {"z": [1], "exp_avg_sq": [0.5], "lr_max": [0.25], "weight_sum": [1.5]},
        2,
        {"param": [1.125], "z": [0], "lr_max": [0.5], "weight_sum": [2]},
    ),
    ("schedule_free_adamw", {**FREE, "lr": 0.0}, [2], [1], {}, 1, {"param": [2], "weight_sum": [0]}),
    # A gradient of rank one is estimated exactly, so the update is its sign.
    (
        "adafactor",
        FACTOR,
        [[2, 2], [2, 2]],
        [[1, -3], [2, 6]],
        {},
        1,
        {"param": [[1, 3], [1, 1]], "row_var": [[5], [20]], "col_var": [[2.5, 22.5]]},
    ),
    # One iteration takes the singular value 1 to 2 + 1 - 0.5. Four rows to a column double the rate.
    (
        "muon",
        {**MUON, "ns_coefficients": (2.0, 1.0, -0.5), "ns_steps": 1, "weight_decay": 0.0},
        [[0], [0], [0], [0]],
        [[1], [1], [-1], [1]],
        {},
        1,
        {"param": [[-0.25], [-0.25], [0.25], [-0.25]]},
    ),
    ("sparse_adam", {**PLAIN, "betas": (0.5, 0.75)}, [2], [2], {}, 1, {"param": [1.5], "exp_avg_sq": [1]}),
    (
        "sgd",
        {**PLAIN, "momentum": 0, "max_grad_norm": 1 + 2e-7},
        [0, 0],
        [3, 4],
        {},
        1,
        {"param": [-0.6, -0.8]},
    ),
    ("sgd", {**PLAIN, "momentum": 0, "max_grad_norm": 6.0}, [0, 0], [3, 4], {}, 1, {"param": [-3, -4]}),
]


@pytest.mark.parametrize(("name", "options", "param", "grad", "state", "count", "expected"), HAND)
def test_values_worked_by_hand(name, options, param, grad, state, count, expected):
    param, grad = np.array(param, float), np.array(grad, float)
    state, norm = {key: np.array(x, float) for key, x in state.items()}, oracle.grad_norm([(grad, DOUBLE)])
    after = oracle.step(name, param, grad, state, options, count, DOUBLE, norm=norm)
    for key, values in expected.items():
        np.testing.assert_allclose(after[key].value, values, atol=1e-12)


def test_every_further_name_is_tested():
    assert {row[0] for row in HAND} >= set(oracle.ALL_NAMES) - set(oracle.NAMES)


def test_the_average_lies_beyond_y_as_seen_from_z():
    assert averaged.schedule_free_average(exact([2.0], DOUBLE), exact([1.0], DOUBLE), 0.5).value == [3]


def test_clipping_without_a_norm_is_refused():
    with pytest.raises(ValueError, match="needs the norm"):
        oracle.step("lamb", np.ones(1), np.ones(1), {}, {**LAMB, "max_grad_norm": 1.0}, 1, DOUBLE)


@pytest.mark.parametrize("zero", ["param", "grad"])
def test_lamb_is_judged_closely_where_a_norm_is_zero(zero):
    param, grad = (np.full(4, float(name != zero)) for name in ("param", "grad"))
    after = oracle.step("lamb", param, grad, {}, {**LAMB, "eps": 1e-6}, 1, Precision("float32"))
    assert after["param"].error.max() < 1e-5


def torch_shares(name, cls, options, shape, dtype, done=None):
    """Of each key, over four steps by torch's class. That is given `done` on top of the options."""
    generator, used = torch.Generator().manual_seed(0), {}
    param = torch.randn(shape, generator=generator).to(getattr(torch, dtype))
    optimizer, precision = cls([param], **{**options, **(done or {})}), Precision(dtype, "each")

    def values():
        held = {"param": param, **optimizer.state[param]}
        return {key: x.double().numpy().copy() for key, x in held.items() if key != "step"}

    for count in range(1, 5):
        grad = (torch.randn(shape, generator=generator) * 3.0 ** (count % 3 - 1)).to(param)
        listed = grad > -0.2 if name == "sparse_adam" else None
        param.grad = grad if listed is None else (grad * listed).to_sparse()
        state = values()
        optimizer.step()
        arguments = (name, state.pop("param"), grad.double().numpy(), state, options, count, precision)
        expected = oracle.step(*arguments, listed=None if listed is None else listed.numpy())
        assert values().keys() == expected.keys()
        for key, seen in values().items():
            used.setdefault(key, []).extend(share(seen, expected[key]).ravel())
    return {key: np.array(x) for key, x in used.items()}


TORCH = {
    "adafactor": (torch.optim.Adafactor, {**FACTOR, "lr": 0.6, "beta2_decay": -0.8, "weight_decay": 0.1}),
    "muon": (torch.optim.Muon, MUON),
    "sparse_adam": (torch.optim.SparseAdam, {"lr": 0.1, "betas": (0.9, 0.99), "eps": 1e-3}),
}


@pytest.mark.parametrize("dtype", ["float64", "float32", "bfloat16"])
@pytest.mark.parametrize(
    ("name", "shape", "given"),
    [
        *(("adafactor", shape, {}) for shape in [(), (9,), (5, 7), (2, 3, 4)]),
        ("adafactor", (5, 7), {"eps": (0.7, 2.0), "d": 1.1, "maximize": True}),
        *(("muon", shape, {}) for shape in [(1, 5), (4, 6), (6, 3)]),
        ("muon", (4, 6), {"ns_steps": 2, "adjust_lr_fn": "match_rms_adamw", "momentum": 0.3}),
        ("sparse_adam", (5, 7), {"maximize": True}),
    ],
)
def test_torch_is_within_the_bound(name, shape, given, dtype):
    cls, options = TORCH[name]
    used = torch_shares(name, cls, {**options, **given}, shape, dtype)
    assert all(np.fmax.reduce(x, initial=0) <= ONE for x in used.values())
    assert dtype == "bfloat16" or np.isnan(used["param"]).mean() <= (0.25 if name == "muon" else 0)


@pytest.mark.parametrize(
    ("name", "done"),
    [
        *(("adafactor", x) for x in [{"d": 1.001}, {"beta2_decay": -0.801}, {"eps": (None, 2.0)}]),
        *(("muon", x) for x in [{"ns_steps": 6}, {"nesterov": False}, {"lr": 0.1001}, {"eps": 1.0}]),
        ("muon", {"ns_coefficients": (3.44, -4.775, 2.0315)}),
        ("sparse_adam", {"eps": 1.1e-3}),
    ],
)
def test_a_mishandled_option_fails(name, done):
    used = torch_shares(name, *TORCH[name], (4, 6), "float32", done)
    assert np.fmax.reduce(used["param"]) > LIMIT


def test_muon_gives_up_where_a_rounding_could_go_either_way():
    grad = np.random.default_rng(0).normal(size=(48, 48))
    after = oracle.step("muon", np.ones_like(grad), grad, {}, MUON, 1, Precision("float32"))
    assert (after["param"].error == math.inf).all()
    assert after["momentum_buffer"].error.max() < 1e-6
