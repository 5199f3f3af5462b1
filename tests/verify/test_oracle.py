import itertools
import math

import numpy as np
import pytest
import torch

from truestep.verify import oracle
from truestep.verify.bounds import LIMIT, Precision, share

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

CLASSES = {
    "adadelta": torch.optim.Adadelta,
    "adagrad": torch.optim.Adagrad,
    "adam": torch.optim.Adam,
    "adamw": torch.optim.AdamW,
    "sgd": torch.optim.SGD,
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
CHOICES = {
    "adadelta": {"rho": [0.0, 0.2, 0.5, 0.9, 0.999, 1.0], "eps": EPS},
    "adagrad": {"lr_decay": [0.0, 1e-3, 0.7], "initial_accumulator_value": [0.0, 1e-7, 0.1], "eps": EPS},
    "adam": {**ADAM, "decoupled_weight_decay": [False, True]},
    "adamw": ADAM,
    "sgd": {"momentum": [0.0, 0.3, 0.9, 1.0], "dampening": [0.0, 0.1, 1.0], "nesterov": [False, True]},
}
STATE = {
    "adadelta": ["square_avg", "acc_delta"],
    "adagrad": ["sum"],
    "adam": ["exp_avg", "exp_avg_sq", "max_exp_avg_sq"],
    "adamw": ["exp_avg", "exp_avg_sq", "max_exp_avg_sq"],
    "sgd": ["momentum_buffer"],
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
}
# The bound's own float64 rounding is not part of the bound.
ONE = 1 + 1e-12


def rounded(values, dtype):
    return torch.as_tensor(values).to(getattr(torch, dtype)).double().numpy()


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
    keys = STATE[name] if count > 1 and options.get("momentum") != 0 else []
    state = {
        key: rounded(values() if key in ("exp_avg", "momentum_buffer") else values() ** 2, dtype)
        for key in keys
        if key != "max_exp_avg_sq" or options["amsgrad"]
    }
    return name, param, grad, state, options, count


def torch_step(case, dtype, **path):
    name, param, grad, state, options, count = case
    dtype = getattr(torch, dtype)
    tensor = torch.tensor(param, dtype=dtype)
    tensor.grad = torch.tensor(grad, dtype=dtype)
    optimizer = CLASSES[name](
        [tensor], **{k: options[k] for k in options if k in {**SHARED, **CHOICES[name]}}, **path
    )
    if state:
        optimizer.state[tensor] = {key: torch.tensor(value, dtype=dtype) for key, value in state.items()}
        optimizer.state[tensor]["step"] = torch.tensor(count - 1.0)
    optimizer.step()
    after = {"param": tensor, **optimizer.state[tensor]}
    return {key: value.double().numpy() for key, value in after.items() if key != "step"}


def once_step(case, dtype):
    """A float32 step whose outputs are rounded to `dtype`."""
    name, param, grad, state, options, count = case
    if name == "adagrad" and not state:
        state = {"sum": rounded(np.full(param.shape, options["initial_accumulator_value"]), dtype)}
    after = torch_step((name, param, grad, state, options, count), "float32")
    return {key: rounded(value, dtype) for key, value in after.items()}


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
    decoupled = name == "adamw" or options.get("decoupled_weight_decay")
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
    else:
        beta1, beta2 = options["betas"]
        m, v = mean(held("exp_avg"), g, beta1), mean(held("exp_avg_sq"), g, beta2, True)
        after = {"exp_avg": m, "exp_avg_sq": v}
        if options["amsgrad"]:
            v = after["max_exp_avg_sq"] = v.maximum(held("max_exp_avg_sq"))
        bias1, bias2 = 1 - beta1**count, 1 - beta2**count
        root = pick(v.sqrt() / cast(bias2**0.5), v.sqrt() * cast(1 / bias2**0.5), (v / cast(bias2)).sqrt())
        update = pick(
            scaled(cast(lr / bias1), m, root + cast(eps)),
            scaled(cast(lr), m / cast(bias1), root + cast(eps)),
            scaled(cast(lr * bias2**0.5 / bias1), m, v.sqrt() + cast(eps * bias2**0.5)),
        )
        after["param"] = decayed(update) if decoupled else p - update
    return {key: rounded(value, precision.dtype) for key, value in after.items()}


def shares(after, case, precision):
    expected = oracle.step(*case, precision)
    assert after.keys() == expected.keys()
    return np.concatenate([share(after[key], expected[key]) for key in expected])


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
    precision = Precision(dtype, "each")
    used = np.concatenate([shares(torch_step(c, dtype, foreach=foreach), c, precision) for c in cases])
    assert 0.3 < peak(used) <= ONE
    assert np.isnan(used).mean() <= {"float16": 0.3, "bfloat16": 0.001}.get(dtype, 0)


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("name", oracle.NAMES)
def test_a_float32_step_rounded_once_is_within_the_bound(name, dtype):
    rng = np.random.default_rng(2)
    cases = [draw(rng, name, dtype) for _ in range(30)]
    used = np.concatenate([shares(once_step(c, dtype), c, Precision(dtype)) for c in cases])
    assert 0.9 < peak(used) <= ONE
    assert np.isnan(used).mean() <= (0.02 if dtype == "float16" else 0)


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

    keys = [key for key in STATE[name] if count > 1 and (key != "max_exp_avg_sq" or options.get("amsgrad"))]
    state = {key: values(1 if key in ("exp_avg", "momentum_buffer") else 2) for key in keys}
    return name, values(), values(), state, {**ORDINARY, **options}, count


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
    ],
)
def test_a_mishandled_option_fails(name, asked, done, dtype):
    case = ordinary(name, dtype, **asked)
    wrong = ordinary(name, dtype, **{**asked, **done})
    after = once_step(wrong, dtype) if dtype in HALVES else torch_step(wrong, dtype)
    assert peak(shares(after, case, Precision(dtype))) > LIMIT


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
    cut = {k: (v.astype(np.float32).view(np.uint32) & 0xFFFF0000).view(np.float32) for k, v in after.items()}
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
    for result in oracle.step(name, zeros, zeros, {}, options, 1, Precision(dtype)).values():
        assert result.value == 0
        assert result.error < 1e-25


@pytest.mark.parametrize("name", oracle.NAMES)
def test_a_gradient_that_is_not_finite_spoils_only_its_own_element(name):
    grad = np.array([math.nan, math.inf, -math.inf, 1.0])
    for result in oracle.step(name, np.ones(4), grad, {}, ORDINARY, 1, Precision("float32")).values():
        assert list(result.error == math.inf) == [True, True, True, False]


@pytest.mark.parametrize("shape", [(), (0,), (2, 0), (2, 3)])
@pytest.mark.parametrize("name", oracle.NAMES)
def test_results_have_the_shape_of_the_parameter(name, shape):
    after = oracle.step(name, np.ones(shape), np.ones(shape), {}, ORDINARY, 1, Precision("float32"))
    for result in after.values():
        assert result.value.shape == result.error.shape == shape


@pytest.mark.parametrize(
    ("name", "state", "count", "message"),
    [("lion", {}, 1, "no oracle"), ("sgd", {}, 0, "from 1"), ("adagrad", {"sum": np.ones(1)}, 2, "sum has")],
)
def test_bad_arguments_are_refused(name, state, count, message):
    with pytest.raises(ValueError, match=message):
        oracle.step(name, np.ones(2), np.ones(2), state, ORDINARY, count, Precision("float32"))
