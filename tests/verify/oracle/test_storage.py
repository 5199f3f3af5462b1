"""The decoders and the bounds of the storage formats, on bytes worked by hand and on a homemade encoder."""

import math

import numpy as np
import pytest

from truestep.verify.bounds import LIMIT, Bounded, Precision, exact, formats, share
from truestep.verify.oracle import storage
from truestep.verify.oracle.storage import Format

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

SINGLE = Precision("float32")
UNSIGNED = [(0, 0, 16), (2, 2, 17), (6, 6, 18), (14, 14, 19), (math.inf, 30, 20)]
SIGNED = [(6, 0, 17), (7, 2, 18), (10, 6, 19), (math.inf, 14, 20)]


def as_bytes(*numbers):
    return np.array(numbers, np.uint8)


def through_8_bits(block, rng, coarser=0):
    block = block.astype(np.float32)
    bits, signed = np.abs(block).view(np.uint32), bool((block < 0).any())
    top = int(bits.max() >> 23)
    spread = top - int(bits[bits > 0].min(initial=bits.max()) >> 23)
    _, reach, shift = next(row for row in (SIGNED if signed else UNSIGNED) if spread <= row[0])
    offset, shift = np.uint32(max(top - reach, 1) << 23), shift + coarser
    k = (np.abs(block) + offset.view(np.float32)).view(np.uint32) - offset
    k = np.maximum((k + rng.integers(1 << shift, size=k.size)) >> shift, (block > 0) & (not signed))
    codes = (k + 128 * (block < 0)).astype(np.uint8)
    return storage.decode_blocks(codes, as_bytes(offset >> 23, shift + 32 * signed))


def blocks(rng, scales=(1.0, 1e-25, 1e20)):
    for decades in (0, 0.5, 1.5, 2.2, 3, 4, 12):
        for signs in ([1], [1, -1]):
            for scale in scales:
                sizes = rng.uniform(1, 1.9, 64) * 10 ** -rng.uniform(0, decades, 64) * scale
                yield (sizes * rng.choice(signs, 64)).astype(np.float32).astype(np.float64)


def test_codes_worked_by_hand():
    # With c = 1 and 16 bits dropped, 128 codes span each doubling.
    assert list(storage.decode_blocks(as_bytes(0, 1, 128, 192), as_bytes(127, 16))) == [0, 2**-7, 1, 2]
    assert list(storage.decode_blocks(as_bytes(8, 128 + 17), as_bytes(126, 32 + 20))) == [0.5, -1.75]
    special = storage.decode_blocks(as_bytes(126, 254, 127), as_bytes(127, 64 + 32 + 20))
    np.testing.assert_array_equal(special, [math.inf, -math.inf, math.nan])
    second_block = storage.decode_blocks(np.full(65, 128, np.uint8), as_bytes(127, 16, 130, 16))
    assert list(second_block[63:]) == [1, 8]
    with pytest.raises(ValueError, match="65 codes"):
        storage.decode_blocks(np.zeros(65, np.uint8), as_bytes(127, 16))


def test_compensations_worked_by_hand():
    compensation = as_bytes(0, 64, 255, 255, 1, 0).reshape(3, 2)
    seen = storage.decode_compensated(np.array([2.0, -1.0, 0.0]), compensation, "bfloat16")
    assert list(seen) == [2 + 2**-8, -1 - 2**-23, 2**-123]


@pytest.mark.parametrize(
    ("dtype", "options", "param", "state"),
    [
        ("float32", {"rounding": "kahan"}, "nearest", Format("float32")),
        ("float16", {"rounding": "kahan"}, "compensated", Format("bfloat16", "stochastic")),
        ("bfloat16", {"rounding": "stochastic", "state_format": "float32"}, "stochastic", Format("float32")),
        ("float64", {"state_format": "bfloat16"}, "nearest", Format("bfloat16", "stochastic")),
    ],
)
def test_which_tensor_takes_which_format(dtype, options, param, state):
    assert (storage.of_param(dtype, options).encoding, storage.of_state(dtype, options)) == (param, state)


def test_every_coding_is_within_a_tight_bound_and_a_coarser_one_is_not():
    rng = np.random.default_rng(0)
    for block in blocks(rng):
        bound = formats.in_blocks(exact(block, SINGLE))
        assert 0.3 < share(through_8_bits(block, rng), bound).max() <= 1
        assert share(through_8_bits(block, rng, coarser=3), bound).max() > LIMIT


def test_an_error_that_could_change_the_coding_is_covered():
    rng = np.random.default_rng(1)
    for block in blocks(rng, (1.0, 1e-37, 1e-42)):
        error = np.abs(block).max() * rng.choice([0, 1e-6, 1e-3, 0.1], 64, p=[0.7, 0.1, 0.1, 0.1])
        computed = np.where(error > 0, block + 0.9 * error * rng.choice([-1, 1], 64), block)
        assert (
            share(through_8_bits(computed, rng), formats.in_blocks(Bounded(block, error, SINGLE))).max() <= 1
        )


def test_a_value_goes_to_one_of_the_codes_around_it():
    rng, judged = np.random.default_rng(2), []
    for block in blocks(rng):
        below, gap, error = formats.codes_around(exact(block, SINGLE))
        ups = ((np.abs(through_8_bits(block, rng)) - below) / gap)[np.isfinite(error)]
        assert np.minimum(np.abs(ups), np.abs(ups - 1)).max() < 1e-5
        judged.append(np.isfinite(error).mean())
    assert np.mean(judged) > 0.9


def test_only_a_block_without_a_negative_value_keeps_its_smallest():
    values = np.array([1.0, 1e-30, 0.0, *[1.0] * 61, 1e-30, -1.0])
    assert list(formats.kept_positive(exact(values, SINGLE))[[1, 2, 64]]) == [True, False, False]


def test_a_block_with_an_unknown_element_is_not_judged():
    values = np.array([math.nan, *[1.0] * 64])
    assert list(np.isinf(formats.in_blocks(exact(values, SINGLE)).error)) == [True] * 64 + [False]


@pytest.mark.parametrize(("dtype", "unit"), [("bfloat16", 2.0**-23), ("float16", 2.0**-26)])
def test_a_compensated_value_is_good_to_one_unit(dtype, unit):
    bound = Format(dtype, "compensated").stored(exact([1.3, 2 - 1e-5], Precision(dtype)))
    assert list(bound.error) == [unit, 2 * unit]
