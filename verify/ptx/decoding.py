"""Turns a kernel's PTX into the list of operations that the machine runs. Calls are inlined."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass

from truestep.verify.ptx import analysis, arithmetic, communication, parsing
from truestep.verify.ptx.assembler import B64, Assembler
from truestep.verify.ptx.errors import NotEmulated
from truestep.verify.ptx.operations import Op, Operation
from truestep.verify.ptx.parsing import Function, Instruction, Module, Scope, SourceLine, elements
from truestep.verify.ptx.spelling import Spelling

LOWERINGS = {**arithmetic.LOWERINGS, **communication.LOWERINGS}
_MOST_NAMED = 4


@dataclass(frozen=True)
class Program:
    name: str
    operations: list[Operation]
    lines: list[SourceLine]
    """For each operation."""
    registers: list[int]
    """What each holds at the start."""
    parameters: list[int]
    """The register of each."""
    tables: Mapping[int, bytes]
    """The module's global variables, by the register that is to hold the address."""
    shared_bytes: int
    """Without those that the launch adds."""
    local_bytes: int


def decode(ptx: str, pointers: Collection[int]) -> Program:
    """`pointers` are the positions of the parameters that are tensors."""
    module = parsing.parse(ptx)
    decoder = _Decoder(module)
    decoder.inline(module.kernel, {})
    code, name = decoder.code, module.kernel.name
    if unknown := list(decoder.unknown.items()):
        named = ", ".join(f"{what} ({line})" for what, line in unknown[:_MOST_NAMED])
        more = f" and {len(unknown) - _MOST_NAMED} more" if len(unknown) > _MOST_NAMED else ""
        raise NotEmulated(f"the kernel {name} cannot be emulated: it has {named}{more}")
    code.emit(Op.EXIT, B64)
    operations, parameters = code.finished(), list(code.parameters.values())
    analysis.attribute_addresses(operations, {parameters[i]: i for i in pointers})
    analysis.settle_ordering(operations, fenced=decoder.fenced)
    shared, local = code.sizes["shared"], code.sizes["local"]
    return Program(name, operations, code.lines, code.initial, parameters, code.tables, shared, local)


class _Decoder:
    def __init__(self, module: Module) -> None:
        self.code = Assembler(module)
        self.unknown: dict[str, SourceLine] = {}
        self.fenced = False
        self._functions = module.functions
        self._calls: dict[str, tuple[int, SourceLine]] = {}
        """The functions that are being inlined, each with the label of its end and the line of the call."""

    def inline(self, function: Function, arguments: Mapping[str, int]) -> None:
        self._calls[function.name] = (end := self.code.register()), self.code.line
        self._scope(function.body, arguments)
        del self._calls[function.name]
        self.code.guard = 0
        self.code.place(end)

    def _scope(self, scope: Scope, given: Mapping[str, int]) -> None:
        with self.code.inside(scope, given):
            for statement in scope.statements:
                if isinstance(statement, Scope):
                    self._scope(statement, {})
                elif isinstance(statement, str):
                    self.code.place(self.code.operand(statement))
                else:
                    try:
                        self._instruction(statement)
                    except NotEmulated as error:
                        self.unknown.setdefault(str(error), self.code.line)

    def _instruction(self, instruction: Instruction) -> None:
        code, name, operands = self.code, Spelling(instruction.name), instruction.operands
        end, call = next(reversed(self._calls.values()))
        code.begin(instruction if instruction.line.number else instruction._replace(line=call))
        self.fenced |= name.opcode in communication.FENCES
        name.ignore("uni" if name.opcode in ("bra", "call", "ret") else "")
        if name.opcode in LOWERINGS:
            name.require("b128" not in name.left)
            LOWERINGS[name.opcode](code, name, operands)
        elif name.opcode in ("bra", "ret"):
            code.emit(Op.BRANCH, B64, variant=code.operand(operands[0]) if operands else end)
        elif name.opcode in ("exit", "trap"):
            code.emit(Op[name.opcode.upper()], B64)
        else:
            name.require(name.opcode == "call" and not code.guard)
            self._call(operands)
        name.require(not name.left)

    def _call(self, operands: list[str]) -> None:
        callee = next(x for x in operands if not x.startswith("("))
        if callee == "__assertfail":
            self.code.emit(Op.TRAP, B64)
        elif callee in self._functions and callee not in self._calls:
            function = self._functions[callee]
            given = [self.code.operand(x) for each in operands if each != callee for x in elements(each)]
            self.inline(function, dict(zip([*function.results, *function.parameters], given, strict=True)))
        elif callee != "vprintf":
            raise NotEmulated(f"a call of {callee}")
