"""Lowers the instructions that reach beyond a thread's registers: memory, the warp and barriers."""

from truestep.verify.ptx import parsing
from truestep.verify.ptx.arithmetic import FLOAT_OPS, INTEGER_OPS, U32, Lowering, pack, parts
from truestep.verify.ptx.assembler import B64, PRED, Assembler, window
from truestep.verify.ptx.operations import TYPES, Flag, Op, Order, Shuffle, Space
from truestep.verify.ptx.parsing import elements
from truestep.verify.ptx.spelling import Spelling

_SPACES = {
    "global": Space.GLOBAL,
    "const": Space.GLOBAL,
    "shared": Space.SHARED,
    "shared::cta": Space.SHARED,
    "local": Space.LOCAL,
    "param": Space.LOCAL,
    "param::func": Space.LOCAL,
    "param::entry": Space.LOCAL,
    None: Space.GENERIC,
}
_ORDERINGS = {
    "acquire": Flag.ACQUIRES,
    "release": Flag.RELEASES,
    "acq_rel": Flag.ACQUIRES | Flag.RELEASES,
    "volatile": Flag.ACQUIRES,
    "relaxed": Flag.NONE,
}
_ATOMICS = {"exch": Op.EXCHANGE, "cas": Op.SWAP_IF_EQUAL, "inc": Op.INCREMENT, "dec": Op.DECREMENT}
_CACHING = r"L[12]::\w+|c[agsv]|lu|nc|w[bt]"
_SCOPES = "cta|cluster|gpu|sys"


def _space(name: Spelling) -> Space:
    name.ignore(f"{_CACHING}|{_SCOPES}|weak|v[248]")
    return _SPACES[name.take(*filter(None, _SPACES))]


def _load(code: Assembler, name: Spelling, operands: list[str]) -> None:
    type, space, ordering = name.type, _space(name), name.take(*_ORDERINGS)
    results = list(map(code.operand, elements(operands[0])))
    if (parameter := operands[1].strip("[]")) in code.parameters:
        code.emit(Op.MOVE, type, *results, code.parameters[parameter])
        return
    base, offset = code.address(operands[1])
    if base in results[:-1]:
        base = code.compute(Op.MOVE, B64, base)
    flags, size = _ORDERINGS[ordering] | Flag.POLLS if ordering else Flag.NONE, type.bits // 8
    for i, result in enumerate(results):
        where = {"space": space, "offset": offset + i * size, "alignment": size * (1 if i else len(results))}
        code.emit(Op.LOAD, type, result, base, flags=flags, **where)


def _store(code: Assembler, name: Spelling, operands: list[str]) -> None:
    type, space, (base, offset) = name.type, _space(name), code.address(operands[0])
    name.take("volatile")
    ordering, values, size = name.take("relaxed", "release"), elements(operands[1]), type.bits // 8
    op, flags = (Op.ATOMIC, _ORDERINGS[ordering]) if ordering else (Op.STORE, Flag.NONE)
    for i, value in enumerate(values):
        where = {"space": space, "offset": offset + i * size, "alignment": size * (1 if i else len(values))}
        registers = code.temporary(), base, code.operand(value, type)
        code.emit(op, type, *registers, flags=flags, variant=Op.EXCHANGE, **where)


def _atomic(code: Assembler, name: Spelling, operands: list[str]) -> None:
    """`atom`, and `red`, which has no result. Each element of a vector or a pair is atomic on its own."""
    type, space, flags = name.type, _space(name), _ORDERINGS[name.take(*_ORDERINGS) or "relaxed"]
    kind = name.one_of([*_ATOMICS, "add", "min", "max", "and", "or", "xor"])
    op = _ATOMICS.get(kind) or (FLOAT_OPS if type.mantissa else INTEGER_OPS)[kind]
    name.take("noftz")
    if type.name == "f32" and space != Space.SHARED:
        flags |= Flag.FLUSH
    results = elements(operands[0]) if name.opcode == "atom" else []
    address, given, *rest = operands[bool(results) :]
    (base, offset), width, size = code.address(address), 1 + name.pairs[-1], type.bits // 8
    values = [x for each in elements(given) for x in parts(code, type, code.operand(each, type), width)]
    new, olds = code.operand(rest[0]) if kind == "cas" else 0, []
    for i, value in enumerate(values):
        where = {"space": space, "offset": offset + i * size, "alignment": size * (1 if i else len(values))}
        olds.append(code.register())  # Not a temporary, so that it can be seen whether anything uses it.
        code.emit(Op.ATOMIC, type, olds[-1], base, value, new, flags=flags, variant=op, **where)
    for i, result in enumerate(map(code.operand, results)):
        if width == 1:
            code.emit(Op.MOVE, type, result, olds[i])
        else:
            low, high = olds[2 * i : 2 * i + 2]
            code.emit(Op.INSERT, B64, result, high, low, *[code.constant(type.bits)] * 2)


def _generic_address(code: Assembler, name: Spelling, operands: list[str]) -> None:
    op, start = Op.SUB if name.take("to") else Op.ADD, window(_space(name))
    result, address = map(code.operand, operands)
    code.emit(op if start else Op.MOVE, B64, result, address, code.constant(start))


def _copy(code: Assembler, name: Spelling, operands: list[str]) -> None:
    """`cp.async` copies at once, so there is nothing to wait for. Triton copies all bytes or none."""
    name.one_of(["async"])
    if name.take("commit_group", "wait_group", "wait_all"):
        return
    name.require(_space(name) == Space.SHARED and bool(name.take("global")) and not code.guard)
    (to, to_offset), (source, offset) = map(code.address, operands[:2])
    size, has_length = parsing.number(operands[2]), len(operands) - ("cache_hint" in name.name) > 3
    length = code.operand(operands[3]) if has_length else code.constant(size)
    for i in range(0, size, 4):
        wanted = code.compute(Op.COMPARE, U32, length, code.constant(i), variant=Order.GREATER)
        word, alignment = code.compute(Op.MOVE, U32, 0), 4 if i else size
        code.emit(Op.LOAD, U32, word, source, guard=wanted, offset=offset + i, alignment=alignment)
        code.emit(Op.STORE, U32, 0, to, word, space=Space.SHARED, offset=to_offset + i, alignment=alignment)


def _matrices(code: Assembler, name: Spelling, operands: list[str]) -> None:
    """`ldmatrix` and `stmatrix`, with which Triton changes layouts. Eight lanes give each matrix's rows."""
    name.one_of(["m8n8"])
    name.ignore("sync|aligned|x[124]")
    loads, space, half = name.opcode == "ldmatrix", _space(name), name.type
    values, address = operands if loads else operands[::-1]
    (base, offset), lane, k = code.address(address), code.operand("%laneid"), code.constant
    row = code.compute(Op.SHIFT_RIGHT, U32, lane, k(2))
    column = code.compute(Op.MUL, U32, code.compute(Op.AND, U32, lane, k(3)), k(2))
    places = [(row, column), (row, code.compute(Op.ADD, U32, column, k(1)))]
    if name.take("trans"):
        places = [(column, row) for row, column in places]
    base = code.compute(Op.MOVE, B64, base)
    for i, register in enumerate(map(code.operand, elements(values))):
        halves = [code.temporary(), code.temporary()] if loads else parts(code, half, register, 2)
        for (row, column), value in zip(places, halves, strict=True):
            giver = code.compute(Op.ADD, U32, row, k(8 * i))
            start = code.compute(Op.SHUFFLE, B64, base, giver, k(31), variant=Shuffle.IDX)
            at = code.compute(Op.ADD, B64, start, code.compute(Op.MUL, U32, column, k(2)))
            op, registers = (Op.LOAD, (value, at)) if loads else (Op.STORE, (0, at, value))
            code.emit(op, half, *registers, space=space, offset=offset, alignment=2)
        if loads:
            pack(code, half, register, halves)


def _shuffle(code: Assembler, name: Spelling, operands: list[str]) -> None:
    name.one_of(["sync"])
    mode = Shuffle[name.one_of([x.name.lower() for x in Shuffle]).upper()]
    result, *in_range = map(code.operand, operands[0].split("|"))
    value, lane, limits = map(code.operand, operands[1:4])
    code.emit(Op.SHUFFLE, name.type, result, value, lane, limits, *in_range, variant=mode)


def _vote(code: Assembler, name: Spelling, operands: list[str]) -> None:
    name.one_of(["sync"])
    kind, (result, holds, members) = name.one_of(["ballot", "any", "all"]), map(code.operand, operands)
    if kind == "ballot":
        code.emit(Op.BALLOT, U32, result, holds, members)
    else:
        code.emit(Op.REDUCE, PRED, result, holds, members, variant=Op.OR if kind == "any" else Op.AND)


def _reduce(code: Assembler, name: Spelling, operands: list[str]) -> None:
    name.one_of(["sync"])
    name.require(not name.type.mantissa)
    op = INTEGER_OPS[name.one_of(["add", "min", "max", "and", "or", "xor"])]
    code.emit(Op.REDUCE, name.type, *map(code.operand, operands), variant=op)


def _barrier(code: Assembler, name: Spelling, operands: list[str]) -> None:
    """Only that of a whole block or of a warp."""
    name.one_of(["sync"])
    name.ignore("cta|aligned")
    name.require(len(operands) == 1)
    code.emit(Op.WARP_SYNC if name.take("warp") else Op.BARRIER, TYPES["b32"])


def _nothing(code: Assembler, name: Spelling, operands: list[str]) -> None:
    """Hints for the caches and the scheduler, and fences, which `analysis` accounts for."""
    name.left.clear()


FENCES = ("fence", "membar")
LOWERINGS: dict[str, Lowering] = {
    "ld": _load,
    "st": _store,
    "atom": _atomic,
    "red": _atomic,
    "cvta": _generic_address,
    "cp": _copy,
    "ldmatrix": _matrices,
    "stmatrix": _matrices,
    "shfl": _shuffle,
    "vote": _vote,
    "redux": _reduce,
    "bar": _barrier,
    "barrier": _barrier,
    **dict.fromkeys(("createpolicy", "prefetch", "nanosleep", "griddepcontrol", *FENCES), _nothing),
}
