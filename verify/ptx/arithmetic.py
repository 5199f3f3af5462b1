"""Lowers the instructions that compute within one thread."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from truestep.verify.ptx.assembler import B64, PRED, Assembler
from truestep.verify.ptx.operations import TYPES, Flag, Op, Order, Rounding, Type
from truestep.verify.ptx.parsing import elements
from truestep.verify.ptx.spelling import Spelling

Lowering: TypeAlias = Callable[[Assembler, Spelling, list[str]], None]

U32 = TYPES["u32"]
INTEGER_OPS = {
    "add": Op.ADD,
    "sub": Op.SUB,
    "div": Op.DIV,
    "rem": Op.REM,
    "min": Op.MIN,
    "max": Op.MAX,
    "abs": Op.ABS,
    "and": Op.AND,
    "or": Op.OR,
    "xor": Op.XOR,
    "shl": Op.SHIFT_LEFT,
    "shr": Op.SHIFT_RIGHT,
    "selp": Op.SELECT,
    "bfe": Op.EXTRACT,
    "bfi": Op.INSERT,
    "prmt": Op.PERMUTE,
    "lop3": Op.LOOK_UP,
    "popc": Op.COUNT_ONES,
    "clz": Op.LEADING_ZEROS,
    "brev": Op.REVERSE,
}
FLOAT_OPS = {
    "add": Op.FADD,
    "sub": Op.FSUB,
    "mul": Op.FMUL,
    "div": Op.FDIV,
    "fma": Op.FMA,
    "mad": Op.FMA,
    "sqrt": Op.FSQRT,
    "min": Op.FMIN,
    "max": Op.FMAX,
}
_APPROXIMATE = {
    name: Op[f"{name.upper()}_APPROX"]
    for name in ("div", "rcp", "sqrt", "rsqrt", "ex2", "lg2", "sin", "cos", "tanh")
}
_ORDERED = {
    "eq": Order.EQUAL,
    "ne": Order.LESS | Order.GREATER,
    "lt": Order.LESS,
    "le": Order.LESS | Order.EQUAL,
    "gt": Order.GREATER,
    "ge": Order.GREATER | Order.EQUAL,
}
_COMPARISONS = {
    **_ORDERED,
    **{f"{name}u": outcomes | Order.UNORDERED for name, outcomes in _ORDERED.items()},
    "lo": _ORDERED["lt"],
    "ls": _ORDERED["le"],
    "hi": _ORDERED["gt"],
    "hs": _ORDERED["ge"],
    "num": ~Order.UNORDERED,
    "nan": Order.UNORDERED,
}


def parts(code: Assembler, type: Type, register: int, count: int) -> list[int]:
    """The values that are packed in a register, the lowest first."""
    return [
        code.compute(Op.SHIFT_RIGHT, B64, register, code.constant(i * type.bits)) if i else register
        for i in range(count)
    ]


def pack(code: Assembler, type: Type, result: int, values: Sequence[int]) -> None:
    packed = 0
    for i, value in enumerate(values):
        packed = code.compute(Op.INSERT, B64, value, packed, *map(code.constant, (i * type.bits, type.bits)))
    code.emit(Op.MOVE, B64, result, packed)


def _elementwise(code: Assembler, name: Spelling, op: Op, registers: list[int], **fields: Any) -> None:
    """One operation, or one on each half of a packed pair."""
    result, *sources = registers
    type = name.type
    if name.pairs[-1]:
        halves = zip(*(parts(code, type, x, 2) for x in sources), strict=True)
        pack(code, type, result, [code.compute(op, type, *half, **fields) for half in halves])
    else:
        code.emit(op, type, *registers, **fields)


def _registers(code: Assembler, name: Spelling, operands: list[str]) -> list[int]:
    name.require(not name.is_mixed)
    return [code.operand(x, name.type) for x in operands]


def _integer(code: Assembler, name: Spelling, operands: list[str]) -> None:
    op, (result, *sources) = INTEGER_OPS[name.opcode], _registers(code, name, operands)
    _elementwise(code, name, op, [result, *sources])
    if name.take("relu"):
        _elementwise(code, name, Op.MAX, [result, result, 0])


def _multiply(code: Assembler, name: Spelling, operands: list[str]) -> None:
    result, a, b, *addend = _registers(code, name, operands)
    op = Op.MUL_HIGH if name.one_of(("lo", "hi", "wide")) == "hi" else Op.MUL
    # Not a temporary, so that the origin of an address can be followed.
    code.emit(op, name.type, product := code.register() if addend else result, a, b)
    if addend:
        code.emit(Op.ADD, B64, result, product, *addend)


def _with_carry(code: Assembler, name: Spelling, operands: list[str]) -> None:
    """Arithmetic on several words. `addc`, `subc` and `madc` read the carry, and `.cc` writes it."""
    result, *terms = _registers(code, name, operands)
    word, op = TYPES[f"u{name.type.bits}"], Op.SUB if name.opcode.startswith("sub") else Op.ADD
    if name.opcode.startswith("mad"):
        half = Op.MUL_HIGH if name.one_of(("lo", "hi")) == "hi" else Op.MUL
        terms[:2] = [code.compute(half, name.type, *terms[:2])]
    total, carry = terms[0], 0
    for term in [terms[1], code.carry] if name.opcode.endswith("c") else terms[1:]:
        before, total = total, code.compute(op, word, total, term)
        wrapped = Order.GREATER if op == Op.SUB else Order.LESS
        carry = code.compute(
            Op.OR, PRED, carry, code.compute(Op.COMPARE, word, total, before, variant=wrapped)
        )
    if name.take("cc"):
        code.emit(Op.MOVE, PRED, code.carry, carry)
    code.emit(Op.MOVE, word, result, total)


def _float(code: Assembler, name: Spelling, operands: list[str]) -> None:
    registers, flags = _registers(code, name, operands), name.flags("ftz", "sat", "relu", "NaN")
    rounding = name.rounding() or Rounding.NEAREST
    if name.take("approx"):
        op = _APPROXIMATE[name.opcode]
    elif name.take("full"):
        op = Op.DIV_FULL
    elif name.opcode == "rcp":
        op, registers = Op.FDIV, [registers[0], code.operand("1.0", name.type), registers[1]]
    else:
        name.require(name.opcode in FLOAT_OPS and (name.opcode not in ("min", "max") or len(operands) == 3))
        op = FLOAT_OPS[name.opcode]
    if not (name.take("xorsign") and name.one_of(["abs"])):
        _elementwise(code, name, op, registers, flags=flags, rounding=rounding)
        return
    # As `tl.clamp` gives: the lesser or greater magnitude, with the product of the signs.
    (result, a, b), signs, size = registers, _sign_bits(name), code.temporary()
    sizes = [code.compute(Op.AND, B64, x, code.constant(~signs)) for x in (a, b)]
    _elementwise(code, name, op, [size, *sizes], flags=flags)
    sign = code.compute(Op.AND, B64, code.compute(Op.XOR, B64, a, b), code.constant(signs))
    code.emit(Op.OR, B64, result, size, sign)


def _sign_bits(name: Spelling) -> int:
    return sum(1 << (name.type.bits * i - 1) for i in ((1, 2) if name.pairs[-1] else (1,)))


def _number(code: Assembler, name: Spelling, operands: list[str]) -> None:
    if name.type.mantissa:
        _float(code, name, operands)
    elif "cc" in name.left:
        _with_carry(code, name, operands)
    elif name.opcode in ("mul", "mad"):
        _multiply(code, name, operands)
    else:
        _integer(code, name, operands)


def _sign(code: Assembler, name: Spelling, operands: list[str]) -> None:
    """`abs` and `neg`."""
    result, value = _registers(code, name, operands)
    type = name.type
    if not type.mantissa:
        code.emit(
            *((Op.ABS, type, result, value) if name.opcode == "abs" else (Op.SUB, type, result, 0, value))
        )
        return
    if flags := name.flags("ftz"):
        _elementwise(code, name, Op.FCONVERT, [flushed := code.temporary(), value], to=type, flags=flags)
        value = flushed
    signs = _sign_bits(name)
    op, mask = (Op.AND, ~signs) if name.opcode == "abs" else (Op.XOR, signs)
    code.emit(op, B64, result, value, code.constant(mask))


def _copy_sign(code: Assembler, name: Spelling, operands: list[str]) -> None:
    result, sign, size = _registers(code, name, operands)
    code.emit(Op.INSERT, B64, result, size, sign, 0, code.constant(name.type.bits - 1))


def _not(code: Assembler, name: Spelling, operands: list[str]) -> None:
    code.emit(Op.XOR, name.type, *_registers(code, name, operands), code.constant(-1))


def _funnel_shift(code: Assembler, name: Spelling, operands: list[str]) -> None:
    *registers, by = _registers(code, name, operands)
    op, limit = (Op.MIN, 32) if name.one_of(("clamp", "wrap")) == "clamp" else (Op.AND, 31)
    by = code.compute(op, U32, by, code.constant(limit))
    code.emit(Op.FUNNEL_LEFT if name.one_of(("l", "r")) == "l" else Op.FUNNEL_RIGHT, U32, *registers, by)


def _highest_bit(code: Assembler, name: Spelling, operands: list[str]) -> None:
    name.require(not name.type.signed)
    result, value = _registers(code, name, operands)
    zeros = code.compute(Op.LEADING_ZEROS, name.type, value)
    if name.take("shiftamt"):
        nonzero = code.compute(Op.COMPARE, name.type, value, 0, variant=Order.GREATER)
        code.emit(Op.SELECT, U32, result, zeros, code.constant(-1), nonzero)
    else:
        code.emit(Op.SUB, U32, result, code.constant(name.type.bits - 1), zeros)


def _compare(code: Assembler, name: Spelling, operands: list[str]) -> None:
    """`setp`. Its second result is the first's negation, or for a packed pair that of the upper halves."""
    type, flags = name.type, name.flags("ftz")
    fields = {"variant": _COMPARISONS[name.one_of(_COMPARISONS)], "flags": flags}
    op, joined = Op.FCOMPARE if type.mantissa else Op.COMPARE, name.take("and", "or", "xor")
    results, sources = list(map(code.operand, operands[0].split("|"))), _registers(code, name, operands[1:3])
    if len(results) == 1 and not joined:
        code.emit(op, type, *results, *sources, **fields)
        return
    halves = zip(*(parts(code, type, x, 1 + name.pairs[-1]) for x in sources), strict=True)
    outcomes = [code.compute(op, type, *half, **fields) for half in halves]
    outcomes.append(code.compute(Op.XOR, PRED, outcomes[0], code.constant(1)))
    if joined:
        outcomes = [code.compute(INTEGER_OPS[joined], PRED, x, code.operand(operands[3])) for x in outcomes]
    for result, outcome in zip(results, outcomes, strict=False):
        code.emit(Op.MOVE, PRED, result, outcome)


def _test(code: Assembler, name: Spelling, operands: list[str]) -> None:
    """`testp` compares the bits of the magnitude with those of infinity."""
    kinds = {"finite": "lt", "infinite": "eq", "number": "le", "notanumber": "gt"}
    result, value = _registers(code, name, operands)
    largest = 2 ** (name.type.bits - 1) - 1
    size = code.compute(Op.AND, B64, value, code.constant(largest))
    infinity = code.constant(largest >> name.type.mantissa << name.type.mantissa)
    code.emit(Op.COMPARE, B64, result, size, infinity, variant=_ORDERED[kinds[name.one_of(kinds)]])


def _move(code: Assembler, name: Spelling, operands: list[str]) -> None:
    results, sources = ([code.operand(x, name.type) for x in elements(each)] for each in operands)
    if len(results) == len(sources) == 1:
        code.emit(Op.MOVE, name.type, *results, *sources)
        return
    part = TYPES[f"b{name.type.bits // max(len(results), len(sources))}"]
    if len(results) == 1:
        pack(code, part, results[0], sources)
    else:
        for i, result in enumerate(results):
            code.emit(Op.EXTRACT, B64, result, *sources, *map(code.constant, (i * part.bits, part.bits)))


def _convert(code: Assembler, name: Spelling, operands: list[str]) -> None:
    name.require(name.is_mixed)
    type, to = name.type, name.result
    result, *sources = (code.operand(x, type) for x in operands)
    flags, whole = name.flags("ftz", "sat", "satfinite", "relu"), name.rounding("i")
    fields = {"to": to, "flags": flags, "rounding": name.rounding() or whole or Rounding.NEAREST}
    if not (type.mantissa or to.mantissa):
        value = code.compute(Op.CLAMP if flags & Flag.SATURATE else Op.MOVE, type, *sources, to=to)
        code.emit(Op.MOVE, to, result, value)
        return
    if type.mantissa and to.mantissa:
        op = Op.FCONVERT if whole is None else Op.FROUND
    else:
        op = Op.INT_TO_FLOAT if to.mantissa else Op.FLOAT_TO_INT
    if name.pairs[0]:  # Of two operands, the first goes to the upper half.
        values = parts(code, type, sources[0], 2) if name.pairs[1] else sources[::-1]
        pack(code, to, result, [code.compute(op, type, x, **fields) for x in values])
    else:
        code.emit(op, type, result, *sources, **fields)


LOWERINGS: dict[str, Lowering] = {
    **dict.fromkeys(INTEGER_OPS, _integer),
    **dict.fromkeys(_APPROXIMATE, _float),
    **dict.fromkeys(FLOAT_OPS, _number),
    **dict.fromkeys(("addc", "subc", "madc"), _with_carry),
    "abs": _sign,
    "neg": _sign,
    "copysign": _copy_sign,
    "not": _not,
    "shf": _funnel_shift,
    "bfind": _highest_bit,
    "setp": _compare,
    "testp": _test,
    "mov": _move,
    "cvt": _convert,
}
