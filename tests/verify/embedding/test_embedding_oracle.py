import functools
import itertools
import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from truestep.verify.bounds import LIMIT, share, spacing
from truestep.verify.oracle import embedding
from truestep.verify.oracle.embedding import Batch, Settings, backward, forward

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

RECORDED = json.loads((Path(__file__).parents[2] / "data/recordings/fbgemm_tbe.json").read_text())["cases"]
OPTIMIZERS = ("sgd", "adagrad", "rowwise_adagrad")
# The bound's own float64 rounding is not part of the bound.
ONE = 1 + 1e-12


def rounded(values, dtype, how=np.rint):
    gap = spacing(values, dtype)
    return how(values / gap) * gap


def recorded_settings(case):
    optimizer = case["optimizer"].removeprefix("EXACT_").lower()
    decays = optimizer == "rowwise_adagrad" and case["weight_decay_mode"] != "NONE"
    return Settings(
        tuple(zip(case["rows"], case["dims"], strict=True)),
        tuple(case["feature_table_map"]),
        optimizer,
        case["lr"],
        case["eps"],
        case["pooling"].lower(),
        case["weight_decay"] if decays else 0.0,
        "decoupled" if case["weight_decay_mode"] == "DECOUPLE" else "l2",
        case["max_norm"] or None,
        case["max_gradient"],
        case["weights_dtype"].replace("FP", "float"),
        case["output_dtype"].replace("FP", "float"),
    )


def recorded_batch(case, step):
    indices, offsets = np.array(step["indices"], dtype=np.int64), np.array(step["offsets"])
    if "out_of_range" in case["name"]:
        rows = np.array(case["rows"])[case["feature_table_map"]]
        per_feature = np.diff(offsets).reshape(len(rows), -1).sum(axis=1)
        indices[(indices < 0) | (indices >= np.repeat(rows, per_feature))] = 0
    given = np.array(step["per_sample_weights"]) if case["weighted"] else None
    return Batch(indices, offsets, given, None, case["batch_per_feature_per_rank"])


@pytest.mark.parametrize("case", RECORDED, ids=lambda case: case["name"])
def test_the_oracle_follows_the_recordings(case):
    settings = recorded_settings(case)
    close = functools.partial(np.testing.assert_allclose, rtol=0, atol=case["tolerance"])
    weights = [np.array(table) for table in case["weights"]]
    state = [np.zeros(table.shape if settings.optimizer == "adagrad" else len(table)) for table in weights]
    for number, (step, seen) in enumerate(zip(case["steps"], case["upstream"]["steps"], strict=True)):
        batch = recorded_batch(case, step)
        results = {"output": forward(settings, weights, batch)}
        updates, results["per_sample_weights_grad"] = backward(
            settings, weights, state, batch, np.array(step["grad_output"])
        )
        for key, values in seen.items():
            # Only the first step starts from known weights, so only there do the bounds apply.
            if number == 0:
                assert np.all(share(rounded(np.array(values), "float32"), results[key]) <= ONE)
            elif case["upstream_follows_formula"]:
                close(results[key].value, values)
        for table, update in enumerate(updates):
            weights[table][update.rows] = rounded(update.weights.value, settings.dtype)
            if update.state is not None:
                state[table][update.rows] = update.state.value
    expected = case["upstream" if case["upstream_follows_formula"] else "formula"]
    for table in range(len(weights)):
        close(weights[table], expected["weights"][table])
        if settings.optimizer != "sgd":
            close(state[table], expected["state"][table])


def sequential(terms):
    return functools.reduce(np.add, terms)


def pairwise(terms):
    half = len(terms) // 2
    return pairwise(terms[:half]) + pairwise(terms[half:]) if half else terms[0]


def lanes(terms):
    return sequential([sequential(terms[lane::4][::-1]) for lane in range(min(4, len(terms)))])


def problem(settings, *, weighted=True, fresh=False, scale=1.0, size=8):
    """Read-only weights, state, batch and output gradient."""
    rng = np.random.default_rng(0)
    features = len(settings.feature_table_map)
    lengths = rng.integers(0, 8, (features, size))
    rows, dims = np.array(settings.tables)[list(settings.feature_table_map)].T
    indices = rng.integers(np.repeat(rows, lengths.sum(axis=1)))
    given = rounded(rng.normal(size=len(indices)), "float32") if weighted else None
    batch = Batch(indices, np.cumsum([0, *lengths.ravel()]), given, [each != 1 for each in range(features)])
    weights = [rounded(scale * rng.normal(size=shape), settings.dtype) for shape in settings.tables]
    shapes = [shape if settings.optimizer == "adagrad" else shape[0] for shape in settings.tables]
    state = [rounded(rng.random(shape) * (0 if fresh else scale**2), "float32") for shape in shapes]
    grad = rounded(scale * rng.normal(size=(size, dims.sum())), settings.output_dtype)
    for array in (*weights, *state, indices, batch.offsets, grad):
        array.flags.writeable = False
    return weights, state, batch, grad


def subject(s, weights, state, batch, grad, add=sequential, folded=False, fault=None):
    """Plain loops in the compute type. `folded` takes reciprocals and combines the scalars first."""
    real = np.float64 if s.dtype == "float64" else np.float32
    how = np.trunc if fault == "truncates" else np.rint
    lr, decay, eps = real(s.lr), real(s.weight_decay), real(s.eps)

    def mean(terms, count):
        return add([each * (1 / real(count)) for each in terms]) if folded else add(terms) / real(count)

    def clipped(g):
        return g if s.max_gradient is None else np.clip(g, -real(s.max_gradient), real(s.max_gradient))

    given = np.ones(len(batch.indices)) if batch.per_sample_weights is None else batch.per_sample_weights
    given, output, sample_grad = given.astype(real), np.zeros(grad.shape), np.zeros(len(given))
    terms, column = {}, 0
    for feature, table in enumerate(s.feature_table_map):
        w = weights[table].astype(real)
        columns = slice(column, column := column + w.shape[1])
        for sample in range(len(grad)):
            bag = range(*batch.offsets[feature * len(grad) + sample :][:2])
            count = len(bag) if s.pooling == "mean" else 1
            if bag:
                output[sample, columns] = mean([given[i] * w[batch.indices[i]] for i in bag], count)
            g = grad[sample, columns].astype(real)
            g = g if fault == "clips the sum" else clipped(g)
            for i in bag:
                term = mean([given[i] * g], 1 if fault == "forgets the length" else count)
                terms.setdefault((table, batch.indices[i]), []).append(term)
                if batch.feature_requires_grad[feature]:
                    sample_grad[i] = mean(g * w[batch.indices[i]], count)

    weights, state = [each.copy() for each in weights], [each.copy() for each in state]
    for (table, row), parts in terms.items():
        w = weights[table][row].astype(real)
        raw = real(add(np.array(parts, dtype=np.float16))) if fault == "sums in half" else add(parts)
        raw = clipped(raw) if fault == "clips the sum" else raw
        g = raw + decay * w if s.weight_decay_mode == "l2" else raw
        divisor = real(1)
        if s.optimizer != "sgd":
            squares = add([each * each for each in parts]) if fault == "squares each duplicate" else g * g
            total = real(state[table][row]) + (squares if s.optimizer == "adagrad" else mean(squares, len(w)))
            state[table][row] = total
            divisor = np.sqrt(total + eps) if fault == "eps under the root" else np.sqrt(total) + eps
        rate = lr * (1 / divisor)
        if s.weight_decay_mode == "decoupled":
            w = w * (1 - lr * decay) - rate * g if folded else w - lr * (decay * w) - lr * g / divisor
        elif folded and s.optimizer != "adagrad":
            w = w * (1 - rate * decay) - rate * raw
        else:
            w = w - (rate * g if folded else lr * (g / divisor))
        if fault == "rounds twice":
            w = real(rounded(w, s.dtype))
        if s.max_norm is not None:
            square, limit = add(w * w), real(s.max_norm)
            if square > limit * limit if folded else np.sqrt(square) > limit:
                w = w * (limit * (1 / np.sqrt(square))) if folded else w * limit / np.sqrt(square)
        weights[table][row] = rounded(w, s.dtype, how)
    return rounded(output, s.output_dtype, how), weights, state, sample_grad


def shares(settings, inputs, **variant):
    """The largest share of its bound that each result uses. It is NaN if any element cannot be judged."""
    weights, state, batch, grad = inputs
    output, new_weights, new_state, sample_grad = subject(settings, *inputs, **variant)
    updates, expected = backward(settings, weights, state, batch, grad)
    used = {"output": [share(output, forward(settings, weights, batch))]}
    if expected is not None:
        used["sample_grad"] = [share(sample_grad, expected)]
    for table, update in enumerate(updates):
        assert not np.delete(new_weights[table] - weights[table], update.rows, axis=0).any()
        used.setdefault("weights", []).append(share(new_weights[table][update.rows], update.weights))
        if update.state is not None:
            used.setdefault("state", []).append(share(new_state[table][update.rows], update.state))
    return {key: np.max([each.max(initial=0) for each in parts]) for key, parts in used.items()}


# Table 0 is shared by features that are not adjacent, and table 2 is unused.
BASE = Settings(((12, 13), (9, 1), (3, 4), (30, 24)), (0, 1, 0, 3), lr=0.3)
OPTIONS = {
    "plain": {},
    "mean, l2": {"pooling": "mean", "weight_decay": 0.1, "max_gradient": 0.7},
    "decoupled, max_norm": {"weight_decay": 0.1, "weight_decay_mode": "decoupled", "max_norm": 3.3},
}
DTYPES = [
    ("float32", "float32"),
    ("float32", "float64"),
    ("float16", "bfloat16"),
    ("bfloat16", "float16"),
    ("float64", "float32"),
    ("float64", "float64"),
]
VARIANTS = [(sequential, False), (pairwise, True), (lanes, False), (lanes, True)]


@pytest.mark.parametrize(("dtype", "output_dtype"), DTYPES)
@pytest.mark.parametrize("options", OPTIONS)
@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_every_order_stays_within_the_bounds(optimizer, options, dtype, output_dtype):
    settings = replace(BASE, optimizer=optimizer, dtype=dtype, output_dtype=output_dtype, **OPTIONS[options])
    for (add, folded), flags in zip(VARIANTS, itertools.product([False, True], repeat=2), strict=True):
        inputs = problem(settings, weighted=flags[0], fresh=flags[1])
        used = shares(settings, inputs, add=add, folded=folded)
        assert all(each <= ONE for each in used.values()), used


@pytest.mark.parametrize("scale", [1e-41, 1e-21, 1e12])
@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_the_bounds_hold_at_extreme_scales(optimizer, scale):
    settings = replace(BASE, optimizer=optimizer, **OPTIONS["mean, l2"])
    for folded in (False, True):
        used = shares(settings, problem(settings, scale=scale), folded=folded)
        assert all(each <= ONE for each in used.values()), used


def test_a_norm_at_the_limit_may_fall_either_way():
    settings = replace(BASE, lr=0.0, max_norm=0.7)
    weights, *rest = problem(settings)
    weights = [rounded(0.7 * w / np.linalg.norm(w, axis=1, keepdims=True), "float32") for w in weights]
    for add, folded in VARIANTS:
        assert shares(settings, (weights, *rest), add=add, folded=folded)["weights"] <= ONE


@pytest.mark.parametrize(
    ("fault", "options", "result"),
    [
        ("truncates", {"dtype": "float16"}, "weights"),
        ("truncates", {"dtype": "bfloat16", "max_norm": 1.0}, "weights"),
        ("truncates", {"output_dtype": "float16"}, "output"),
        ("sums in half", {"dtype": "float16"}, "weights"),
        ("rounds twice", {"dtype": "float16", "max_norm": 1.0}, "weights"),
        ("forgets the length", {"pooling": "mean"}, "weights"),
        ("clips the sum", {"max_gradient": 2.0}, "weights"),
        ("squares each duplicate", {"optimizer": "adagrad"}, "state"),
        ("eps under the root", {"optimizer": "adagrad", "eps": 1e-5}, "weights"),
        ("eps under the root", {"optimizer": "rowwise_adagrad", "eps": 1e-4}, "weights"),
    ],
)
def test_a_fault_is_caught(fault, options, result):
    settings = replace(BASE, **options)
    assert shares(settings, problem(settings), fault=fault)[result] > LIMIT


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_a_typical_bound_is_a_few_ulps(optimizer):
    settings = replace(BASE, optimizer=optimizer, lr=0.01)
    new = backward(settings, *problem(settings, fresh=True))[0][0].weights
    assert np.median(new.error / spacing(new.value, "float32")) < 2


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_stochastic_rounding_allows_either_neighbour(dtype):
    settings = replace(BASE, dtype=dtype, stochastic_rounding=True)
    update = backward(settings, *problem(settings))[0][0]
    gap = spacing(update.unrounded.value, dtype)
    assert np.median(update.unrounded.error / gap) < 0.01
    assert np.median(update.weights.error / gap) < 1
    for how in (np.floor, np.ceil):
        assert np.all(share(rounded(update.unrounded.value, dtype, how), update.weights) <= ONE)


def test_the_size_of_a_block_changes_nothing(monkeypatch):
    settings = replace(BASE, optimizer="rowwise_adagrad", **OPTIONS["mean, l2"])
    inputs = problem(settings)
    whole = shares(settings, inputs)
    monkeypatch.setattr(embedding, "_BLOCK", 40)
    assert shares(settings, inputs) == whole


@pytest.mark.parametrize(
    ("pooling", "sizes", "bags", "shape"),
    [
        ("sum", None, 0, (0, 6)),
        ("mean", None, 4, (2, 6)),
        ("none", None, 0, (0, 3)),
        ("none", None, 4, (0, 3)),
        ("sum", [[0, 0], [0, 0]], 0, (0,)),
        ("mean", [[0, 1], [2, 0]], 3, (9,)),
    ],
)
def test_a_batch_without_indices_gives_exact_zeros_and_no_update(pooling, sizes, bags, shape):
    settings = Settings(((5, 3),), (0, 0), "adagrad", pooling=pooling)
    batch = Batch(np.zeros(0, dtype=np.int64), np.zeros(bags + 1, dtype=np.int64), None, None, sizes)
    output = forward(settings, [np.ones((5, 3))], batch)
    assert output.value.shape == output.error.shape == shape
    assert not output.value.any()
    assert not output.error.any()
    (update,), _ = backward(settings, [np.ones((5, 3))], None, batch, np.ones(shape))
    assert update.weights.value.shape == update.state.value.shape == (0, 3)


def test_bad_arguments_are_refused():
    weights, state, batch, grad = problem(BASE)
    with pytest.raises(ValueError, match="optimizer"):
        replace(BASE, optimizer="adam")
    with pytest.raises(ValueError, match="offsets"):
        forward(BASE, weights, replace(batch, offsets=batch.offsets[:-1]))
    with pytest.raises(ValueError, match="grad_output"):
        backward(BASE, weights, state, batch, grad.T)
