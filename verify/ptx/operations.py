"""The few operations that PTX instructions are lowered to. The C templates get their names from here."""

import enum
from dataclasses import dataclass

Op = enum.IntEnum(
    "Op",
    """
    MOVE SELECT ADD SUB MUL MUL_HIGH DIV REM MIN MAX ABS AND OR XOR SHIFT_LEFT SHIFT_RIGHT COMPARE CLAMP
    EXTRACT INSERT PERMUTE FUNNEL_LEFT FUNNEL_RIGHT LOOK_UP COUNT_ONES LEADING_ZEROS REVERSE
    FADD FSUB FMUL FDIV FMA FSQRT FMIN FMAX FCOMPARE FCONVERT FROUND FLOAT_TO_INT INT_TO_FLOAT
    DIV_FULL DIV_APPROX RCP_APPROX SQRT_APPROX RSQRT_APPROX EX2_APPROX LG2_APPROX SIN_APPROX COS_APPROX
    TANH_APPROX
    EXCHANGE SWAP_IF_EQUAL INCREMENT DECREMENT
    SHUFFLE BALLOT REDUCE WARP_SYNC
    LOAD STORE ATOMIC
    BRANCH BARRIER EXIT TRAP
    """,
    start=0,
)


class Flag(enum.IntFlag):
    NONE = 0
    FLUSH = enum.auto()
    """Subnormal operands and results become zero."""
    SATURATE = enum.auto()
    """To [0, 1]."""
    FINITE = enum.auto()
    """What would overflow becomes the largest finite number."""
    RELU = enum.auto()
    KEEP_NAN = enum.auto()
    ACQUIRES = enum.auto()
    RELEASES = enum.auto()
    READS = enum.auto()
    """An atomic operation whose result is used."""
    POLLS = enum.auto()
    """It is meant to see other warps' atomic operations as they happen, as a lock or a ticket is."""


class Order(enum.IntFlag):
    """A comparison is the set of outcomes for which it is true."""

    LESS = 1
    EQUAL = 2
    GREATER = 4
    UNORDERED = 8


class Rounding(enum.IntEnum):
    NEAREST = 0
    TO_ZERO = 1
    DOWN = 2
    UP = 3


class Shuffle(enum.IntEnum):
    UP = 0
    DOWN = 1
    BFLY = 2
    IDX = 3


class Space(enum.IntEnum):
    """A generic address has its space in the highest byte."""

    GLOBAL = 0
    SHARED = 1
    LOCAL = 2
    GENERIC = 3


class Stop(enum.IntEnum):
    """Why a launch has ended."""

    DONE = 0
    RACING_LOAD = 1
    RACING_STORES = 2
    UNWRITTEN = 3
    OUTSIDE = 4
    MISALIGNED = 5
    TRAPPED = 6
    TOO_LARGE = 7
    ENDLESS = 8


@dataclass(frozen=True)
class Type:
    name: str
    bits: int
    signed: bool = False
    mantissa: int = 0
    """The stored bits of a float's significand."""


TYPES = {
    each.name: each
    for each in (
        Type("pred", 1),
        *(Type(f"{kind}{bits}", bits, kind == "s") for kind in "bus" for bits in (8, 16, 32, 64)),
        Type("f64", 64, mantissa=52),
        Type("f32", 32, mantissa=23),
        Type("f16", 16, mantissa=10),
        Type("bf16", 16, mantissa=7),
        Type("e5m2", 8, mantissa=2),
        Type("e4m3", 8, mantissa=3),
    )
}
SPECIAL_REGISTERS = (
    "%tid.x",
    "%laneid",
    "%warpid",
    "%ntid.x",
    *(f"%{name}.{axis}" for name in ("ctaid", "nctaid") for axis in "xyz"),
)
"""They follow register 0, which is always zero."""
ANY_TENSOR = -1


@dataclass
class Operation:
    """`d = op(a, b, c, e)` in the lanes where `guard` holds. All of these are numbers of registers."""

    op: Op
    type: Type
    d: int = 0
    a: int = 0
    b: int = 0
    c: int = 0
    e: int = 0
    guard: int = 0
    """0 if there is none."""
    to: Type = TYPES["b64"]
    """What a conversion gives."""
    rounding: Rounding = Rounding.NEAREST
    flags: Flag = Flag.NONE
    variant: int = 0
    """A comparison's outcomes, a shuffle's mode, the operation of an atomic or a reduction, or a target."""
    space: Space = Space.GLOBAL
    offset: int = 0
    alignment: int = 1
    tensor: int = ANY_TENSOR
    """The kernel's parameter from which a global address is computed."""
