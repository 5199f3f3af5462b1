import math

import numpy as np
import pytest
from oracle_cases import DTYPES, HALVES, ORDINARY, SCALARS, draw, ordinary, rounded
from oracle_steps import CLASSES, once_step, optimizer_step, reordered_step

from truestep.verify import oracle
from truestep.verify.bounds import LIMIT, Precision, share

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


# The bound's own float64 rounding is not part of the bound.
ONE = 1 + 1e-12


@pytest.fixture(params=[6, pytest.param(30, marks=pytest.mark.deep)])
def draws(request):
    """How many random steps a test takes."""
    return request.param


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
@pytest.mark.parametrize("name", [name for name in oracle.NAMES if name != "lion"])
def test_torch_is_within_the_bound(name, dtype, foreach, draws):
    assert_within_a_tight_bound(name, dtype, draws, foreach=foreach)


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_homemade_lion_is_within_the_bound(dtype, draws):
    assert_within_a_tight_bound("lion", dtype, draws)


def assert_within_a_tight_bound(name, dtype, draws, **flags):
    rng = np.random.default_rng(1)
    cases = [draw(rng, name, dtype) for _ in range(draws)]
    if flags.get("foreach") and (name, dtype) == ("radam", "float16"):
        # There torch stores the inverse of its step size, which overflows or is 0 / 0, and is wrong.
        cases = [c for c in cases if c[4]["lr"] >= 0.03 and c[4]["eps"] >= 1e-3]
    precision = Precision(dtype, "each")
    used = np.concatenate([torch_shares(optimizer_step(c, dtype, **flags), c, precision) for c in cases])
    assert peak(used) <= ONE
    # In float64, Rprop's few operations are the oracle's own, to the bit.
    assert peak(used) > 0.3 or (name, dtype) == ("rprop", "float64")
    assert np.isnan(used).mean() <= {"float16": 0.3, "bfloat16": 0.001}.get(dtype, 0)


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("name", oracle.NAMES)
def test_a_float32_step_rounded_once_is_within_the_bound(name, dtype, draws):
    rng = np.random.default_rng(2)
    cases = [draw(rng, name, dtype) for _ in range(draws)]
    used = np.concatenate([torch_shares(once_step(c, dtype), c, Precision(dtype)) for c in cases])
    assert 0.9 < peak(used) <= ONE
    assert np.isnan(used).mean() <= (0.03 if dtype == "float16" else 0)  # Those that overflow.


@pytest.mark.parametrize(("dtype", "rounding"), [(d, "once") for d in DTYPES] + [(d, "each") for d in HALVES])
@pytest.mark.parametrize("name", oracle.NAMES)
def test_any_order_is_within_the_bound_through_underflow_and_overflow(name, dtype, rounding, draws):
    rng = np.random.default_rng(3)
    precision = Precision(dtype, rounding)
    whole_range = {"float64": (-325, 150), "float16": (-9, 4.8)}.get(dtype, (-46, 38))
    for decades in [None, whole_range] * (draws // 2):
        case = draw(rng, name, dtype, decades=decades)
        assert peak(shares(reordered_step(case, precision, rng), case, precision)) <= ONE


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
    after = once_step(wrong, dtype) if dtype in HALVES else optimizer_step(wrong, dtype)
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
    after = optimizer_step(case, "float32")
    tensors = {k: v.astype(np.float32) for k, v in after.items() if v.ndim}
    cut = after | {k: (v.view(np.uint32) & 0xFFFF0000).view(np.float32) for k, v in tensors.items()}
    assert peak(shares(cut, case, Precision("bfloat16"))) > LIMIT


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("name", oracle.NAMES)
def test_rounding_each_operation_does_not_pass_for_rounding_once(name, dtype):
    case = ordinary(name, dtype)
    assert peak(shares(optimizer_step(case, dtype), case, Precision(dtype, "once"))) > LIMIT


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
        ("shampoo", {}, 1, "no oracle"),
        ("asgd", {"mu": np.array([1.0, 0.5])}, 2, "single number"),
        ("sgd", {}, 0, "from 1"),
        ("adagrad", {"sum": np.ones(1)}, 2, "sum has"),
    ],
)
def test_bad_arguments_are_refused(name, state, count, message):
    with pytest.raises(ValueError, match=message):
        oracle.step(name, np.ones(2), np.ones(2), state, ORDINARY, count, Precision("float32"))
