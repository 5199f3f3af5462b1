"""Collects a kernel's operations, and gives its registers, constants, variables and labels their numbers."""

import contextlib
import dataclasses
import re
import struct
from collections import ChainMap
from collections.abc import Iterator, Mapping
from typing import Any

from truestep.verify.ptx import parsing
from truestep.verify.ptx.errors import NotEmulated
from truestep.verify.ptx.operations import SPECIAL_REGISTERS, TYPES, Op, Operation, Space, Type
from truestep.verify.ptx.parsing import Module, Scope, SourceLine, Variable

B64, PRED = TYPES["b64"], TYPES["pred"]
_FIXED = {"%tid.y": 0, "%tid.z": 0, "%ntid.y": 1, "%ntid.z": 1, "WARP_SZ": 32}
_ALIGNMENT = 16


class Assembler:
    def __init__(self, module: Module) -> None:
        self.operations: list[Operation] = []
        self.lines: list[SourceLine] = []
        """For each operation."""
        self.initial = [0] * (1 + len(SPECIAL_REGISTERS))
        """What each register holds at the start."""
        self.sizes = dict.fromkeys(("shared", "local"), 0)
        self.tables: dict[int, bytes] = {}
        """The contents of global variables, by the register that is to hold the address."""
        self.targets: dict[int, int] = {}
        """For each label, the operation that follows it."""
        self.guard, self.line = 0, SourceLine("", 0)
        self._constants = {0: 0}
        self._temporaries: list[int] = []
        self._taken = 0
        self.parameters = {name: self.register() for name in module.kernel.parameters}
        self._names = ChainMap({name: 1 + i for i, name in enumerate(SPECIAL_REGISTERS)})
        self._names.update({name: self.constant(value) for name, value in _FIXED.items()})
        self._names["_"] = self.register()
        self.carry = self.register()
        self.dynamic_shared = self.register()
        """It holds the address of the shared memory whose size the launch gives, which comes last."""
        self._names.update({x.name: self._address_of(x) for x in module.variables})

    def register(self, initial: int = 0) -> int:
        self.initial.append(initial % 2**64)
        return len(self.initial) - 1

    def constant(self, value: int) -> int:
        if value not in self._constants:
            self._constants[value] = self.register(value)
        return self._constants[value]

    def temporary(self) -> int:
        """A register that lasts until the next instruction."""
        if self._taken == len(self._temporaries):
            self._temporaries.append(self.register())
        self._taken += 1
        return self._temporaries[self._taken - 1]

    def begin(self, instruction: parsing.Instruction) -> None:
        self.guard, self.line, self._taken = 0, instruction.line, 0
        self.guard = self.operand(instruction.guard) if instruction.guard else 0

    def emit(self, op: Op, type: Type, *registers: int, **fields: Any) -> None:
        """`registers` are the result's and the operands'."""
        operation = Operation(op, type, *registers, **fields)  # type: ignore[arg-type]
        operation.guard = operation.guard or self.guard
        self.operations.append(operation)
        self.lines.append(self.line)

    def compute(self, op: Op, type: Type, *operands: int, **fields: Any) -> int:
        self.emit(op, type, result := self.temporary(), *operands, **fields)
        return result

    def operand(self, text: str, type: Type = B64) -> int:
        """The register that holds it. `type` says how to read a decimal fraction."""
        if text in self._names:
            return self._names[text]
        if text.startswith("!"):
            return self.compute(Op.XOR, PRED, self.operand(text[1:]), self.constant(1))
        if text.startswith("%"):
            raise NotEmulated(f"the PTX register {text}")
        if type.name in ("f32", "f64") and re.fullmatch(r"-?\d+(\.\d*)?(e[-+]?\d+)?", text):
            bits = struct.pack("<f" if type.bits == 32 else "<d", float(text))
            return self.constant(int.from_bytes(bits, "little"))
        if type.name == "f64" and text[:2].lower() == "0f":
            (value,) = struct.unpack(">f", bytes.fromhex(text[2:]))
            return self.constant(int.from_bytes(struct.pack("<d", value), "little"))
        return self.constant(parsing.number(text))

    def address(self, text: str) -> tuple[int, int]:
        """The register and the offset of an operand such as `[%rd1+16]`."""
        base, _, offset = text.strip("[]").partition("+")
        return self.operand(base), parsing.number(offset or "0")

    @contextlib.contextmanager
    def inside(self, scope: Scope, given: Mapping[str, int]) -> Iterator[None]:
        """With the names that the scope declares. A label has a register too, for the sake of its number."""
        names = {x.name: self._address_of(x) for x in scope.variables}
        for declared in scope.registers:
            stem, _, count = declared.rstrip(">").partition("<")
            for name in [f"{stem}{i}" for i in range(int(count))] if count else [stem]:
                names[name] = self.register()
        names |= {label: self.register() for label in scope.statements if isinstance(label, str)}
        self._names = self._names.new_child({**given, **names})
        try:
            yield
        finally:
            self._names = self._names.parents

    def place(self, label: int) -> None:
        self.targets[label] = len(self.operations)

    def finished(self) -> list[Operation]:
        self.initial[self.dynamic_shared] = self.sizes["shared"]
        return [
            dataclasses.replace(x, variant=self.targets[x.variant]) if x.op == Op.BRANCH else x
            for x in self.operations
        ]

    def _address_of(self, variable: Variable) -> int:
        if variable.space in ("global", "const"):
            self.tables[register := self.register()] = variable.contents
            return register
        if variable.space == "shared" and not variable.size:
            return self.dynamic_shared
        space = "shared" if variable.space == "shared" else "local"  # A call's parameters are local too.
        start = self.sizes[space]
        self.sizes[space] += -(-variable.size // _ALIGNMENT) * _ALIGNMENT
        return self.constant(start)


def window(space: Space) -> int:
    """What is added to an address in the space to make it generic."""
    return space << 56
