"""What the checks need to know of a whole kernel: whose addresses are whose, and which atomics order."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from truestep.verify.ptx.operations import ANY_TENSOR, Flag, Op, Operation

ACCESSES = (Op.LOAD, Op.STORE, Op.ATOMIC)


def attribute_addresses(operations: Sequence[Operation], pointers: Mapping[int, int]) -> None:
    """Marks each access with the one parameter that its address is computed from, if there is one.

    So an overrun shows even if it ends in another tensor. `pointers` gives the parameters by register.
    """
    definitions = defaultdict(list)
    for each in operations:
        definitions[each.d].append(each)

    def origins(register: int, visited: dict[int, set[int]]) -> set[int]:
        """A register that leads back to itself, as a pointer that a loop advances does, adds nothing."""
        if register in pointers:
            return {pointers[register]}
        if not (register and definitions[register]):
            return {ANY_TENSOR}
        if register not in visited:
            visited[register] = set()
            visited[register] = {
                x for each in definitions[register] for x in origins_of_result(each, visited)
            }
        return visited[register]

    def origins_of_result(each: Operation, visited: dict[int, set[int]]) -> set[int]:
        if each.type.bits < 64 or each.op not in (Op.MOVE, Op.SELECT, Op.ADD, Op.SUB):
            return {ANY_TENSOR}
        first = origins(each.a, visited)
        if each.op == Op.MOVE:
            return first
        second = origins(each.b, visited)
        if each.op == Op.SELECT:
            return first | second
        if second == {ANY_TENSOR}:  # An offset.
            return first
        return second if each.op == Op.ADD and first == {ANY_TENSOR} else first | second | {ANY_TENSOR}

    known: dict[int, set[int]] = {}
    for each in operations:
        if each.op in ACCESSES:
            found = known[each.a] = known.get(each.a) or origins(each.a, {})
            each.tensor = min(found) if len(found) == 1 else ANY_TENSOR


def settle_ordering(operations: Sequence[Operation], *, fenced: bool) -> None:
    """Leaves an atomic operation's flags only where it orders other accesses however the blocks are run.

    Triton's atomics acquire and release by default. But one whose result is not used makes nothing wait, and
    would order what follows only by the luck of the schedule. With a fence in the kernel, relaxed ones count.
    """
    loops = [range(x.variant, at) for at, x in enumerate(operations) if x.op == Op.BRANCH and x.variant <= at]
    used = _used_registers(operations)
    ordering = Flag.ACQUIRES | Flag.RELEASES
    for at, each in enumerate(operations):
        if each.op != Op.ATOMIC and not each.flags & Flag.POLLS:
            continue
        flags, in_loop = each.flags | (ordering if fenced else 0), any(at in loop for loop in loops)
        if each.op == Op.LOAD:
            flags &= ~Flag.RELEASES if in_loop else ~(Flag.RELEASES | Flag.POLLS)
        elif each.type.mantissa:
            flags = flags & ~ordering | (Flag.READS if each.d in used else 0)
        elif each.d in used:
            flags |= Flag.READS | Flag.POLLS
        else:
            flags &= ~Flag.ACQUIRES
        each.flags = flags
    if not any(each.flags & Flag.ACQUIRES for each in operations):
        for each in operations:
            each.flags &= ~Flag.RELEASES


def _used_registers(operations: Sequence[Operation]) -> set[int]:
    """Those on which an access or a branch depends."""
    sources: dict[int, list[int]] = defaultdict(list)
    waiting = []
    for each in operations:
        read = [each.a, each.b, each.c, each.e, each.guard]
        sources[each.d] += read
        if each.op in (*ACCESSES, Op.BRANCH, Op.EXIT, Op.TRAP):
            waiting += read
    used = {0}
    while waiting:
        if (register := waiting.pop()) not in used:
            used.add(register)
            waiting += sources[register]
    return used
