import functools
import itertools
import math
import operator
from fractions import Fraction

import numpy as np
import pytest
import torch

from truestep.verify.bounds import (
    LIMIT,
    Bounded,
    Precision,
    average,
    by_sign,
    either,
    exact,
    filled,
    power,
    product,
    scalar,
    share,
    sign_of_product,
    spacing,
    stored_as,
    summed,
)

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

SINGLE = Precision("float32")
# The powers of two from below the smallest subnormal to the largest number.
EXPONENTS = {"float64": (-1076, 1023), "float32": (-151, 127), "float16": (-26, 15), "bfloat16": (-135, 127)}
# The bound's own float64 rounding is not part of the bound.
ONE = 1 + 1e-12

# Each is the bounded form, then one order of evaluating it.
EXPRESSIONS = {
    "sum": (lambda a, b, c: a + b - c,) * 2,
    "product": (lambda a, b, c: a * b * c,) * 2,
    "quotient": (lambda a, b, c: a * b / (b - c),) * 2,
    "cancellation": (lambda a, b, c: ((a + b) - a) * c,) * 2,
    "divide last": (lambda a, b, c: product(a, b, over=[c]), lambda a, b, c: a * b / c),
    "divide first": (lambda a, b, c: product(a, b, over=[c]), lambda a, b, c: a * (b / c)),
    "reciprocal": (lambda a, b, c: product(a, b, over=[c]), lambda a, b, c: 1 / c * a * b),
    "weighted sum": (lambda a, b, c: average(a, b + c, 0.5), lambda a, b, c: a / 2 + (b + c) / 2),
    "lerp": (lambda a, b, c: average(a, b + c, 0.75), lambda a, b, c: a + (b + c - a) / 4),
}


def samples(rng, dtype, size=300):
    """Half span the whole range of the type, and half are near 1."""
    exponents = np.where(np.arange(size) % 2, rng.integers(*EXPONENTS[dtype], size), 0)
    return torch.tensor(np.ldexp(rng.uniform(-2, 2, size), exponents)).to(getattr(torch, dtype))


@pytest.mark.parametrize("dtype", EXPONENTS)
@pytest.mark.parametrize("name", EXPRESSIONS)
def test_the_bound_holds_the_exact_and_the_computed_result(name, dtype):
    bounded, plain = EXPRESSIONS[name]
    rng = np.random.default_rng(0)
    tensors = [samples(rng, dtype) for _ in range(3)]
    arrays = [tensor.double().numpy() for tensor in tensors]
    result = bounded(*(exact(array, Precision(dtype, "each")) for array in arrays))
    judged = np.flatnonzero(np.isfinite(result.error))
    assert len(judged) > 150
    for i in judged:
        true = plain(*(Fraction(array[i]) for array in arrays))
        assert abs(true - Fraction(result.value[i])) <= Fraction(result.error[i])
    for expected in (result, result.stored()):
        assert np.nanmax(share(plain(*tensors).double().numpy(), expected)) <= ONE


@pytest.mark.parametrize("operation", [operator.add, operator.sub, operator.mul, operator.truediv])
def test_the_bound_reaches_the_furthest_corner_of_its_operands_and_no_further(operation):
    result = operation(Bounded([3.0], [0.5], SINGLE), Bounded([-2.0], [1.0], SINGLE))
    furthest = max(abs(operation(a, b) - result.value) for a in (2.5, 3.5) for b in (-3.0, -1.0))
    assert furthest <= result.error <= furthest * (1 + 1e-6)


@pytest.mark.parametrize(("value", "error"), [(4, 0), (4, 1), (4, 4), (1, 9), (0, 1e-40), (0, 0)])
def test_a_root_covers_its_interval_and_stays_finite_at_zero(value, error):
    root = Bounded([value], [error], SINGLE).sqrt()
    centre, radius = Fraction(root.value[0]), Fraction(root.error[0])
    assert (centre + radius) ** 2 >= Fraction(value) + Fraction(error)
    assert max(centre - radius, 0) ** 2 <= max(value - error, 0)
    assert radius <= math.sqrt(error) * (1 + 1e-6) + 2.0**-23 * centre * (1 + 1e-6)


def test_a_root_may_be_one_ulp_off():
    root = exact([1.0], SINGLE).sqrt()
    assert share([1 + 2.0**-23], root) <= ONE


def test_a_root_plus_eps_is_known_to_be_positive():
    assert np.isfinite((1 / (Bounded([0.0], [1.0], SINGLE).sqrt() + 1e-8)).error)


def test_a_maximum_ignores_the_error_of_a_clear_loser():
    larger = Bounded([1.0, 4.5, 6.0], [1.0, 1.0, 1.0], SINGLE).maximum(exact([5.0] * 3, SINGLE))
    assert list(larger.value) == [5, 5, 6]
    assert list(larger.error) == [0, 0.5, 1]


def test_either_covers_both_forms():
    both = either(Bounded([1.0, 1.0], [0.5, 0.1], SINGLE), Bounded([1.0, 1.25], [0.1, 0.5], SINGLE))
    assert list(both.error) == [0.5, 0.75]


@pytest.mark.parametrize(("beta", "count"), [(0.9, 1), (0.999, 2), (0.99999, 3), (0.999, 500), (0.1, 400)])
def test_a_bias_correction_carries_its_cancellation(beta, count):
    bias = 1 - power(beta, count)
    assert abs(1 - Fraction(beta) ** count - Fraction(bias.value.item())) <= bias.error.item()
    assert share(1 - math.nextafter(beta**count, 0), bias) <= ONE


def test_a_power_reaches_the_furthest_corner_of_its_operands():
    result = power(Bounded(2.0, 0.01), Bounded(3.0, 0.01))
    furthest = 2.01**3.01 - 8
    assert furthest <= result.error <= furthest * 1.01


def test_only_a_sign_in_doubt_widens_the_bound():
    argument = Bounded([-2, -1, 0, 0, 0.5, 1, 2, math.nan], [1, 1, 0, 1, 1, 1, 1, 0], SINGLE)
    negative, zero, positive = (exact([value], SINGLE) for value in (10.0, 20.0, 50.0))
    result = by_sign(argument, negative=negative, zero=zero, positive=positive)
    assert list(result.value[:-1]) == [10, 10, 20, 20, 50, 50, 50]
    assert list(result.error) == [0, 10, 0, 30, 40, 30, 0, math.inf]


def test_the_sign_of_a_product_is_in_doubt_only_where_it_underflows():
    a, b = [2.0**-75, 2.0**-74, 1e30, 0.0], [-(2.0**-75), 2.0**-75, 1e30, 1.0]
    result = sign_of_product(exact(a, SINGLE), exact(b, SINGLE))
    assert list(result.value) == [-1, 1, 1, 0]
    assert list(result.error) == [1, 0, 0, 0]


def test_scalar_terms_are_rounded_after_the_host_has_combined_them():
    weighted = (1 - scalar(0.999)) * exact([1.0], SINGLE)
    assert weighted.error <= 2.001 * 2.0**-24 * weighted.value


@pytest.mark.parametrize(
    "result",
    [
        1 / Bounded([1.0], [1.0], SINGLE),
        exact([0.0], SINGLE) / exact([0.0], SINGLE),
        exact([1e30], SINGLE) * 1e10 * 0.0,
        exact([1.0], SINGLE) * 1e39,
        exact([-1.0], SINGLE).sqrt(),
        exact([math.nan], SINGLE).maximum(1.0),
        exact([math.inf], SINGLE) - exact([math.inf], SINGLE),
        either(exact([1.0], SINGLE), exact([math.nan], SINGLE)),
        product(exact([1e30], SINGLE), 1e30, 1e-30),
        average(exact([-1.0], SINGLE), exact([1.0], SINGLE), 0.5, square=True),
        exact([300.0], Precision("float16", "each")) * 300 / 300,
        (exact([300.0], Precision("float16")) * 300).stored(),
        filled((1,), 1e5, Precision("float16")),
        summed(exact([3e38, -3e38, 3e38], SINGLE)),
        summed(exact([math.inf, -math.inf], SINGLE), np.array([2])),
        stored_as(exact([1e5], SINGLE), "float16"),
        stored_as(exact([65505.0], SINGLE), "float16", stochastic=True),
        stored_as(exact([math.nan], SINGLE), "float16", stochastic=True),
    ],
)
def test_what_cannot_be_judged_has_an_infinite_error(result):
    assert result.error == math.inf
    assert result.stored().error == math.inf


def test_an_intermediate_may_exceed_the_storage_type_when_rounded_once():
    assert (exact([300.0], Precision("float16")) * 300 / 300).stored().error < 1e-3


@pytest.mark.parametrize(("dtype", "ulp"), [("float32", 2**-23), ("float16", 2**-10), ("bfloat16", 2**-7)])
def test_storing_allows_only_the_nearest_neighbour(dtype, ulp):
    def stored(ulps):
        return (exact([1.75], Precision(dtype)) + ulps * ulp).stored()

    assert stored(0.5).error == pytest.approx(ulp / 2, rel=1e-3)
    assert share([1.75 + ulp], stored(0.9)) <= ONE
    assert share([1.75], stored(0.9)) > LIMIT
    assert share([1.75 + ulp], stored(0.0)) > LIMIT


def test_flushing_a_subnormal_to_zero_fails():
    assert share([0.0], (exact([2.0**-70], SINGLE) * exact([2.0**-70], SINGLE)).stored()) > LIMIT


@pytest.mark.parametrize("dtype", EXPONENTS)
@pytest.mark.parametrize("value", [0.0, 0.1, 1e-7, 1 + 2.0**-11 + 2.0**-40])
def test_a_filled_tensor_holds_what_torch_would_store(value, dtype):
    tensor = filled((2,), value, Precision(dtype))
    assert np.all(share(torch.full((2,), value, dtype=getattr(torch, dtype)).double().numpy(), tensor) <= 1)
    assert value > 1 or not tensor.error.any()


def test_indexing_keeps_all_that_is_known():
    whole = Bounded([0.0, 4.0], 1.0, SINGLE).sqrt() + 1e-8
    assert (1 / whole[:1]).error == (1 / whole).error[0] < math.inf
    assert whole[1].stored().error == whole.stored().error[1]


def test_a_sum_covers_every_order():
    terms = samples(np.random.default_rng(0), "float32", 1500).numpy().reshape(300, 5)
    expected = summed(exact(terms, SINGLE))
    for order in itertools.permutations(terms.T):
        assert np.nanmax(share(functools.reduce(operator.add, order), expected)) <= ONE


def test_the_worst_order_reaches_the_bound_of_a_sum():
    assert 0.999 < share(1.0, summed(exact([1.0] + [2.0**-24] * 9, SINGLE))) <= ONE


def test_runs_of_no_terms_or_one_are_summed_exactly():
    result = summed(exact([[1.0], [2.0], [4.0]], SINGLE), np.array([0, 1, 0, 2, 0]))
    assert list(result.value[:, 0]) == [0, 1, 0, 6, 0]
    assert list(np.flatnonzero(result.error)) == [3]


@pytest.mark.parametrize("target", EXPONENTS)
@pytest.mark.parametrize("source", ["float32", "float64"])
def test_a_result_may_be_stored_in_another_type(source, target):
    rng = np.random.default_rng(0)
    a, b = samples(rng, source), samples(rng, source)
    expected = stored_as(exact(a.numpy(), Precision(source)) * exact(b.numpy(), Precision(source)), target)
    assert np.nanmax(share((a * b).to(getattr(torch, target)).double().numpy(), expected)) <= ONE


def test_stochastic_rounding_reaches_the_further_neighbour():
    ulp = 2.0**-10
    x = Bounded([1 + ulp / 4, -1 - ulp / 4, 1, 1, 2.0**-26], [0, 0, 0, 1e-7, 0], SINGLE)
    errors = [0.75 * ulp, 0.75 * ulp, 0, ulp, 0.75 * 2.0**-24]
    assert list(stored_as(x, "float16", stochastic=True).error) == errors


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_spacing_agrees_with_numpy(dtype):
    values = np.array([0, 1e-7, 0.3, 1, -1, -2.5, 1000], dtype=dtype)
    np.testing.assert_array_equal(spacing(values, dtype), np.spacing(np.abs(values)))


def test_share():
    inf, nan = math.inf, math.nan
    seen, error, expected = zip(
        (1.5, 0.25, 2),
        (1, 0, 0),
        (1.5, 0, inf),
        (nan, 1, inf),
        (-inf, 1, inf),
        (1, inf, nan),
        (nan, inf, nan),
        strict=True,
    )
    np.testing.assert_array_equal(share(seen, Bounded(np.ones(len(seen)), error)), expected)


def test_bad_arguments_are_refused():
    with pytest.raises(ValueError, match="dtype"):
        Precision("half")
    with pytest.raises(ValueError, match="rounding"):
        Precision("float16", "twice")
    with pytest.raises(ValueError, match="shape"):
        share(np.ones(1), exact(np.ones(2), SINGLE))
    with pytest.raises(ValueError, match="different precisions"):
        exact([1.0], SINGLE) + exact([1.0], Precision("float16"))
