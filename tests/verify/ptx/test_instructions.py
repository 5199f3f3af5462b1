"""Each instruction, beside what NVIDIA's PTX manual says of it, written out with exact numbers."""

import itertools
import math
import random
from fractions import Fraction

import numpy as np
import pytest
import torch

from truestep.verify.ptx import NotEmulated

FORMATS = {"f16": (16, 10), "bf16": (16, 7), "f32": (32, 23), "f64": (64, 52), "e5m2": (8, 2)}
MODES = {"rn": round, "rz": math.trunc, "rm": math.floor, "rp": math.ceil}


@pytest.fixture
def execute(run):
    """The bits of `%rd0` in each lane after the instruction, which finds a row's values in `%rd1` on."""

    def results(instruction, rows, bits=64):
        padded = [[0, *(x % 2**64 for x in row), 0, 0, 0, 0][:5] for row in rows]
        table = np.array(padded + [[0] * 5] * (-len(rows) % 32), np.uint64)
        lines = [
            "mad.lo.u32 %r2, %r1, 32, %r0; mad.wide.u32 %rd9, %r2, 40, %at0;",
            *(f"ld.global.b64 %rd{i}, [%rd9+{8 * i}];" for i in range(1, 5)),
            instruction if ";" in instruction else f"{instruction} {operands(len(rows[0]))};",
            "st.global.b64 [%rd9], %rd0;",
        ]
        run(lines, torch.from_numpy(table.view(np.int64)), blocks=len(table) // 32)
        return [int(x) % 2**bits for x in table[: len(rows), 0]]

    return results


def operands(count):
    return ", ".join(f"%rd{i}" for i in range(count + 1))


def signed(x, bits):
    return (x + 2 ** (bits - 1)) % 2**bits - 2 ** (bits - 1)


def value(bits, kind):
    width, mantissa = FORMATS[kind]
    bias, exponent = 2 ** (width - mantissa - 2) - 1, bits % 2 ** (width - 1) >> mantissa
    significand = bits % 2**mantissa + (2**mantissa if exponent else 0)
    return (-1) ** (bits >> (width - 1)) * significand * Fraction(2) ** (max(exponent, 1) - bias - mantissa)


def infinity(kind):
    width, mantissa = FORMATS[kind]
    return (2 ** (width - 1) - 1) >> mantissa << mantissa


def rounded(x, kind, mode="rn"):
    """The bits of the float to which a nonzero fraction rounds."""
    width, mantissa = FORMATS[kind]
    least = 2 - 2 ** (width - mantissa - 2)
    exponent = abs(x.numerator).bit_length() - x.denominator.bit_length()
    exponent = max(least, exponent - (Fraction(2) ** exponent > abs(x)))
    size = ((exponent - least) << mantissa) + abs(MODES[mode](x / Fraction(2) ** (exponent - mantissa)))
    inwards = mode in ("rz", "rp" if x < 0 else "rm")
    return (x < 0) << (width - 1) | min(size, infinity(kind) - inwards)


def floats(kind, count, columns):
    """Finite and nonzero. In half of the rows all are near 1."""
    chance, (width, mantissa) = random.Random(0), FORMATS[kind]
    one = rounded(Fraction(1), kind)
    ranges = itertools.cycle([(1, infinity(kind)), (one - (3 << mantissa), one + (3 << mantissa))])
    return [
        [chance.randrange(*limits) | chance.getrandbits(1) << (width - 1) for _ in range(columns)]
        for limits in itertools.islice(ranges, count)
    ]


def f32(x):
    return int(np.float32(x).view(np.uint32))


INTEGERS = {
    "add": lambda n, a, b: a + b,
    "sub": lambda n, a, b: a - b,
    "mul.lo": lambda n, a, b: a * b,
    "mul.hi": lambda n, a, b: a * b >> n,
    "mad.lo": lambda n, a, b, c: a * b + c,
    "mad.hi": lambda n, a, b, c: (a * b >> n) + c,
    "div": lambda n, a, b: math.trunc(Fraction(a, b)) if b else -1,
    "rem": lambda n, a, b: a - b * math.trunc(Fraction(a, b)) if b else a,
    "min": lambda n, a, b: min(a, b),
    "max": lambda n, a, b: max(a, b),
    "abs": lambda n, a: abs(a),
    "neg": lambda n, a: -a,
    "and": lambda n, a, b: a & b,
    "or": lambda n, a, b: a | b,
    "xor": lambda n, a, b: a ^ b,
    "not": lambda n, a: ~a,
    "mov": lambda n, a: a,
    "setp.lt": lambda n, a, b: a < b,
    "setp.ge": lambda n, a, b: a >= b,
    "setp.ne": lambda n, a, b: a != b,
}


@pytest.mark.parametrize("name", INTEGERS)
def test_integer_arithmetic(execute, name):
    for kind, n in itertools.product("su", (16, 32, 64)):
        edges = [0, 1, 7, 12345, -1, -7, 2 ** (n - 1) - 1, -(2 ** (n - 1))]
        edges = edges if kind == "s" else [x % 2**n for x in edges]
        rows = list(itertools.product(edges, repeat=INTEGERS[name].__code__.co_argcount - 1))
        if (name, kind) != ("abs", "u"):
            dirty = [[x % 2**n + (0xABC << n) for x in row] for row in rows]  # The upper bits do not count.
            assert execute(f"{name}.{kind}{n}", dirty, n) == [INTEGERS[name](n, *x) % 2**n for x in rows]


NAN, INF, TINY = f32("nan"), f32("inf"), 1
MINUS = 1 << 31
EXAMPLES = [
    ("mul.wide.s32", 64, [((-3, 2**31 - 1), -3 * (2**31 - 1))]),
    ("mul.wide.u16", 32, [((0xFFFF, 0xFFFF), 0xFFFE0001)]),
    ("mad.wide.u32", 64, [((2**32 - 1, 4, 2**40), 2**40 + 2**34 - 4)]),
    ("add.s16x2", 32, [((0x0001FFFF, 0x00020001), 0x00030000)]),
    (
        "add.cc.u32 %r3, %rd1, %rd2; addc.cc.u32 %r3, %rd3, -1; addc.u32 %rd0, 0, 0;",
        32,
        [((-1, 1, 0), 1), ((1, 1, 0), 0)],
    ),
    ("sub.cc.u64 %rd5, %rd1, %rd2; subc.u64 %rd0, %rd3, 0;", 64, [((0, 1, 5), 4), ((1, 1, 5), 5)]),
    (
        "mad.lo.cc.u32 %r3, %rd1, %rd2, %rd3; madc.hi.u32 %rd0, %rd1, %rd2, 0;",
        32,
        [((-1, 3, 3), 3), ((-1, 3, 2), 2)],
    ),
    ("min.relu.s32", 32, [((-3, 5), 0), ((3, 5), 3)]),
    ("shl.b32", 32, [((1, 31), MINUS), ((1, 32), 0), ((1, 200), 0)]),
    ("shr.u32", 32, [((MINUS, 31), 1), ((MINUS, 32), 0)]),
    ("shr.s32", 32, [((MINUS, 4), 0xF8000000), ((MINUS, 99), -1)]),
    ("shf.l.wrap.b32", 32, [((0xF0000000, 0x1, 36), 0x1F)]),
    ("shf.r.clamp.b32", 32, [((0x10, 0xF, 4), 0xF0000001), ((1, 2, 36), 2)]),
    ("bfe.u32", 32, [((0xABCD, 4, 8), 0xBC), ((0xABCD, 4, 0), 0), ((MINUS, 28, 8), 8)]),
    ("bfe.s32", 32, [((0xABCD, 4, 8), -0x44), ((MINUS, 28, 8), -8), ((MINUS, 40, 1), -1)]),
    ("bfi.b32", 32, [((0xFFF, 0, 4, 8), 0xFF0), ((0xFF, 1, 28, 8), 0xF0000001), ((1, 5, 40, 1), 5)]),
    ("prmt.b32", 32, [((0x33221100, 0x776655C4, 0x7130), 0x77113300), ((0x7F, 0x80, 0x8C4C), 0x00FF80FF)]),
    ("lop3.b32", 32, [((0xF0, 0xCC, 0xAA, table), table) for table in (0x80, 0x1A, 0xFE)]),
    ("popc.b64", 32, [((-1,), 64), ((5,), 2)]),
    ("clz.b32", 32, [((0,), 32), ((1,), 31), ((MINUS,), 0)]),
    ("brev.b32", 32, [((3,), 0xC0000000)]),
    ("bfind.u32", 32, [((0,), -1), ((9,), 3)]),
    ("bfind.shiftamt.u32", 32, [((0,), -1), ((9,), 28)]),
    ("selp.b32", 32, [((5, 6, 1), 5), ((5, 6, 0), 6)]),
    ("mov.b32 %rd0, {%rd1, %rd2};", 32, [((0x11234, 0xABCD), 0xABCD1234)]),
    ("mov.b64 {_, %rd0}, %rd1;", 32, [((7 << 32 | 1,), 7)]),
    ("setp.lt.and.s32 %p0|%rd0, %rd1, %rd2, !%rd3;", 1, [((2, 1, 0), 1), ((1, 2, 0), 0), ((2, 1, 1), 0)]),
    ("setp.gt.f16x2 %p0|%rd0, %rd1, %rd2;", 1, [((0x3C000000, 0x3C00), 1), ((0x3C00, 0x3C000000), 0)]),
    ("setp.ne.f32", 1, [((NAN, NAN), 0), ((0, MINUS), 0), ((0, TINY), 1)]),
    ("setp.neu.ftz.f32", 1, [((NAN, NAN), 1), ((0, TINY), 0)]),
    ("setp.num.f32", 1, [((NAN, 0), 0), ((INF, 0), 1)]),
    ("setp.nan.f32", 1, [((NAN, 0), 1), ((INF, 0), 0)]),
    ("testp.finite.f32", 1, [((NAN,), 0), ((INF | MINUS,), 0), ((INF - 1,), 1)]),
    ("min.f32", 32, [((NAN, f32(2)), f32(2)), ((0, MINUS), MINUS), ((NAN, NAN), 0x7FFFFFFF)]),
    ("max.f32", 32, [((f32(-2), NAN), f32(-2)), ((MINUS, 0), 0), ((f32(1), f32(3)), f32(3))]),
    ("max.NaN.f32", 32, [((NAN, f32(2)), 0x7FFFFFFF)]),
    ("min.xorsign.abs.f32", 32, [((f32(-5), f32(2)), f32(-2)), ((f32(-1), f32(-2)), f32(1))]),
    ("max.xorsign.abs.bf16x2", 32, [((0xBF804000, 0x40003F80), 0xC0004000)]),
    ("abs.ftz.f32", 32, [((f32(-2),), f32(2)), ((MINUS | TINY,), 0)]),
    ("neg.bf16x2", 32, [((0x3F80BF80,), 0xBF803F80)]),
    ("copysign.f32", 32, [((f32(-1), f32(3)), f32(-3)), ((0, f32(-3)), f32(3))]),
    ("add.ftz.f32", 32, [((0x7FFFFF, 0x7FFFFF), 0), ((0x800000, 0x80800001), MINUS)]),
    ("add.sat.f32", 32, [((f32(1), f32(1)), f32(1)), ((NAN, 0), 0), ((f32(-1), 0), 0)]),
    ("add.rm.f32", 32, [((f32(1), f32(-1)), MINUS)]),
    ("mul.f32 %rd0, %rd1, 1.5;", 32, [((f32(2),), f32(3))]),
    # Ties that the addend breaks, which a sum in float64 would lose.
    ("fma.rn.f32", 32, [((f32(1 + 2**-12), f32(1 + 2**-12), f32(2**-90)), f32(1 + 2**-11 + 2**-23))]),
    ("fma.rn.bf16", 16, [((0x3F88, 0x3F88, 0x0080), 0x3F91), ((0x3F88, 0x3F88, 0), 0x3F90)]),
    ("fma.rn.relu.f16", 16, [((0x3C00, 0xBC00, 0), 0)]),
    ("sqrt.rn.f32", 32, [((f32(2),), f32(math.sqrt(2))), ((MINUS,), MINUS), ((f32(-1),), 0x7FFFFFFF)]),
    ("rcp.rn.f32", 32, [((f32(3),), f32(1 / 3)), ((MINUS,), INF | MINUS)]),
    ("div.approx.f32", 32, [((f32(3), f32(-(2.0**127))), MINUS), ((f32(6), f32(3)), f32(2))]),
    ("sqrt.approx.ftz.f32", 32, [((TINY,), 0), ((INF,), INF), ((f32(9),), f32(3))]),
    ("rsqrt.approx.f32", 32, [((MINUS,), INF | MINUS), ((INF,), 0)]),
    ("ex2.approx.f32", 32, [((INF | MINUS,), 0), ((0,), f32(1))]),
    ("lg2.approx.f32", 32, [((0,), INF | MINUS), ((f32(1),), 0)]),
    ("ex2.approx.f16x2", 32, [((0x3C000000,), 0x40003C00)]),
    ("rcp.approx.ftz.f64", 64, [((0x4008000012345678,), 0x3FD5555500000000)]),
    ("cvt.s64.s8", 64, [((0x180,), -128)]),
    ("cvt.u16.s32", 32, [((-1,), 0xFFFF)]),
    ("cvt.sat.s8.s32", 8, [((300,), 127), ((-300,), -128), ((-5,), -5)]),
    ("cvt.sat.u32.s64", 32, [((-1,), 0), ((2**40,), -1)]),
    ("cvt.rzi.s32.f32", 32, [((f32(-1.9),), -1), ((NAN,), 0), ((INF,), MINUS - 1), ((f32(-1e20),), MINUS)]),
    ("cvt.rzi.u16.f32", 16, [((f32(-3),), 0), ((f32(1e6),), 0xFFFF)]),
    ("cvt.rni.s64.f32", 64, [((f32(2.5),), 2), ((f32(3.5),), 4), ((NAN,), 1 << 63)]),
    ("cvt.rmi.f32.f32", 32, [((f32(-0.5),), f32(-1))]),
    ("cvt.rpi.ftz.f32.f32", 32, [((f32(-0.5),), MINUS), ((TINY,), 0)]),
    ("cvt.sat.f32.f32", 32, [((f32(2),), f32(1))]),
    ("cvt.rn.f32.s64", 32, [((2**60 + 2**36 + 1,), f32(2.0**60) + 1)]),
    ("cvt.rz.f32.u32", 32, [((2**32 - 1,), f32(2.0**32) - 1)]),
    ("cvt.rn.f16.s16", 16, [((-2049,), 0xE800)]),
    ("cvt.rn.bf16x2.f32", 32, [((f32(1), f32(-2)), 0x3F80C000), ((NAN, INF), 0x7FFF7F80)]),
    ("cvt.rn.satfinite.e4m3x2.f32", 16, [((f32(1e9), f32(2**-9)), 0x7E01), ((NAN, f32(-1.0625)), 0x7FB8)]),
    ("cvt.rn.f16x2.e4m3x2", 32, [((0x7E01,), 0x5F001800), ((0x7F38,), 0x7FFF3C00)]),
    ("cvt.rn.satfinite.e5m2x2.f16x2", 16, [((0x7C003C00,), 0x7B3C)]),
]


@pytest.mark.parametrize(("name", "bits", "cases"), EXAMPLES, ids=[x[0].split()[0] for x in EXAMPLES])
def test_corner_cases(execute, name, bits, cases):
    assert execute(name, [row for row, _ in cases], bits) == [x % 2**bits for _, x in cases]


EXACT = {
    "add": lambda a, b: a + b,
    "sub": lambda a, b: a - b,
    "mul": lambda a, b: a * b,
    "div": lambda a, b: a / b,
    "fma": lambda a, b, c: a * b + c,
}


@pytest.mark.parametrize("kind", ["f16", "bf16", "f32", "f64"])
@pytest.mark.parametrize("name", EXACT)
def test_floats_are_rounded_correctly(execute, name, kind):
    width, rows = FORMATS[kind][0], floats(kind, 128, EXACT[name].__code__.co_argcount)
    cases = [(row, x) for row in rows if (x := EXACT[name](*(value(bits, kind) for bits in row)))]
    rows = [row for row, _ in cases]
    for mode in MODES if width > 16 else ["rn"]:
        right = [rounded(x, kind, mode) for _, x in cases]
        assert execute(f"{name}.{mode}.{kind}", rows, width) == right
    if width == 16:
        pairs = [[a | b << 16 for a, b in zip(*two, strict=True)] for two in itertools.pairwise(rows)]
        assert execute(f"{name}.rn.{kind}x2", pairs, 32) == [
            a | b << 16 for a, b in itertools.pairwise(right)
        ]


@pytest.mark.parametrize(("to", "kind"), list(itertools.permutations(["f16", "bf16", "f32", "f64"], 2)))
def test_conversions_are_rounded_correctly(execute, to, kind):
    rows = floats(kind, 128, 1)
    for mode in MODES:
        right = [rounded(value(x, kind), to, mode) for (x,) in rows]
        assert execute(f"cvt.{mode}.{to}.{kind}", rows, FORMATS[to][0]) == right


def ulps(count):
    return lambda exact, x: count * 2.0 ** (math.frexp(exact)[1] - 24)


APPROXIMATE = {
    "div.full": (lambda a, b: a / b, ulps(2)),
    "div.approx": (lambda a, b: a / b, ulps(2)),
    "rcp.approx": (lambda a: 1 / a, ulps(1)),
    "ex2.approx": (lambda a: 2**a, ulps(2)),
    "sqrt.approx": (math.sqrt, lambda exact, x: 2**-23 * exact),
    "rsqrt.approx": (lambda a: a**-0.5, lambda exact, x: 2**-22.9 * exact),
    "lg2.approx": (lambda a: math.log2(a), lambda exact, x: 2**-22 * (1 if 0.5 < x < 2 else abs(exact))),
    "sin.approx": (math.sin, lambda exact, x: 2**-20.5 if x < 2 * math.pi else 2**-14.7),
    "cos.approx": (math.cos, lambda exact, x: 2**-20.5 if x < 2 * math.pi else 2**-14.7),
    "tanh.approx": (math.tanh, lambda exact, x: 2**-11 * exact),
}


@pytest.mark.parametrize("name", APPROXIMATE)
def test_approximations_use_up_their_documented_error_on_both_sides(execute, name):
    function, bound = APPROXIMATE[name]
    rows = [[x % MINUS for x in row] for row in floats("f32", 512, 1 + name.startswith("div"))[1::2]]
    shares = []
    for row, result in zip(rows, execute(f"{name}.f32", rows, 32), strict=True):
        exact = function(*(given := [float(value(x, "f32")) for x in row]))
        shares.append((float(value(result, "f32")) - exact) / bound(exact, given[0]))
    assert -1.000001 < min(shares) < -0.9
    assert 0.9 < max(shares) < 1.000001


WARP = {
    "shfl.sync.bfly.b32 %rd0, %rd1, 5, 31, -1;": lambda x, i: x[i ^ 5],
    "shfl.sync.up.b32 %rd0, %rd1, 3, 0, -1;": lambda x, i: x[i - 3 if i >= 3 else i],
    "shfl.sync.down.b32 %rd0, %rd1, 3, 0x181F, -1;": lambda x, i: x[i + 3 if i % 8 < 5 else i],
    "shfl.sync.down.b32 %rd5|%rd0, %rd1, 3, 31, -1;": lambda x, i: i < 29,
    "shfl.sync.idx.b32 %rd0, %rd1, 18, 0x101F, -1;": lambda x, i: x[i // 16 * 16 + 2],
    "redux.sync.add.s32 %rd0, %rd1, -1;": lambda x, i: sum(x),
    "redux.sync.min.s32 %rd0, %rd1, -1;": lambda x, i: min(x),
    "redux.sync.max.u32 %rd0, %rd1, -1;": lambda x, i: max(each % 2**32 for each in x),
    "setp.lt.s32 %p0, %rd1, 0; vote.sync.ballot.b32 %rd0, %p0, -1;": lambda x, i: sum(
        (each < 0) << j for j, each in enumerate(x)
    ),
    "setp.eq.u32 %p0, %r0, 7; vote.sync.any.pred %rd0, %p0, -1;": lambda x, i: 1,
    "setp.ne.u32 %p0, %r0, 7; vote.sync.all.pred %rd0, %p0, -1;": lambda x, i: 0,
    # The odd lanes go through a block that lies after the shuffle, so the even ones must wait there.
    "and.b32 %p0, %r0, 1; @%p0 bra ODD; BACK: shfl.sync.bfly.b32 %rd0, %rd1, 1, 31, -1; bra END; "
    "ODD: add.s32 %rd1, %rd1, 100; bra BACK; END: ;": lambda x, i: x[i ^ 1] + 100 * (1 - i % 2),
    "LOOP: add.u32 %rd0, %rd0, 2; setp.le.u32 %p0, %rd0, %r0; @%p0 bra LOOP;": lambda x, i: i // 2 * 2 + 2,
}


@pytest.mark.parametrize("text", WARP)
def test_lanes_exchange_and_diverge(execute, text):
    given = random.Random(0).sample(range(-999, 999), 32)
    assert execute(text, [[x] for x in given], 32) == [WARP[text](given, i) % 2**32 for i in range(32)]


ATOMICS = [
    ("add.u32", 5, "7", 12),
    ("min.s32", 5, "-7", -7),
    ("max.u32", 5, "-7", -7),
    ("and.b32", 6, "3", 2),
    ("or.b32", 6, "3", 7),
    ("xor.b32", 6, "3", 5),
    ("exch.b32", 6, "3", 3),
    ("cas.b32", 6, "6, 9", 9),
    ("cas.b32", 6, "5, 9", 6),
    ("inc.u32", 6, "6", 0),
    ("dec.u32", 0, "6", 6),
    ("add.f32", f32(1), "0f40000000", f32(3)),
    ("add.f32", TINY, "0f00000001", 0),
    ("add.noftz.f16x2", 0x3C000001, "0x3C000001", 0x40000002),
]


@pytest.mark.parametrize(("name", "old", "given", "new"), ATOMICS)
def test_an_atomic_returns_the_old_value_and_leaves_the_new(run, name, old, given, new):
    memory = torch.tensor([old, 0], dtype=torch.int32)
    lines = [f"setp.eq.u32 %p0, %r0, 0; @%p0 atom.global.gpu.acq_rel.{name} %r2, [%at0], {given};"]
    run([*lines, "@%p0 st.global.b32 [%at0+4], %r2;"], memory)
    assert memory.tolist() == [new, old]


@pytest.mark.parametrize("transposed", ["", ".trans"])
def test_matrices_move_between_shared_memory_and_lanes(run, transposed):
    given, loaded, stored = torch.arange(128, dtype=torch.int16), *torch.zeros(2, 128, dtype=torch.int16)
    lines = [
        "shl.b32 %r2, %r0, 3; cvt.u64.u32 %rd0, %r2; shl.b32 %r3, %r0, 4; add.s64 %rd1, %at0, %rd0;",
        "cp.async.ca.shared.global [%r2], [%rd1], 8; cp.async.wait_all;",
        f"ldmatrix.sync.aligned.m8n8.x2{transposed}.shared.b16 {{%r4, %r5}}, [%r3];",
        "add.s64 %rd1, %at1, %rd0; st.global.v2.b32 [%rd1], {%r4, %r5};",
        f"stmatrix.sync.aligned.m8n8.x2{transposed}.shared.b16 [%r3+256], {{%r4, %r5}};",
        "ld.shared.b64 %rd2, [%r2+256]; add.s64 %rd1, %at2, %rd0; st.global.b64 [%rd1], %rd2;",
    ]
    run(lines, given, loaded, stored, shared=512)
    matrices = given.view(2, 8, 8).mT if transposed else given.view(2, 8, 8)
    assert loaded.view(32, 2, 2).equal(matrices.reshape(2, 32, 2).transpose(0, 1))
    assert stored.equal(given)


@pytest.mark.parametrize(
    "text",
    [
        "dp4a.u32.u32 %r2, %r0, %r0, %r0;",
        "add.sat.s32 %r2, %r0, %r0;",
        "prmt.b32.f4e %r2, %r0, %r0, %r0;",
        "cvt.rna.tf32.f32 %r2, %r0;",
        "cvt.rs.bf16x2.f32 %r2, %r0, %r0, %r0;",
        "max.abs.f32 %r2, %r0, %r0, %r0;",
        "bar.sync 1, 64;",
        "ld.shared::cluster.b32 %r2, [%r0];",
        "mma.sync.aligned.m8n8k4.row.col.f64.f64.f64.f64 {%rd0, %rd1}, {%rd2}, {%rd3}, {%rd4, %rd5};",
    ],
)
def test_any_other_instruction_is_named_even_where_it_would_not_run(run, text):
    with pytest.raises(NotEmulated, match=rf"instruction {text.split()[0]} \(kernel.py:2\)"):
        run(["ret;", text])


def test_so_is_a_special_register(run):
    with pytest.raises(NotEmulated, match="register %clock64"):
        run(["mov.u64 %rd0, %clock64;"])
