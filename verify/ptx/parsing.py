"""Reads the text of a PTX module: its functions, its variables, and the source line of each instruction."""

import linecache
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from truestep.verify.ptx.errors import NotEmulated

_COMMENT = re.compile(r'("[^"\n]*")|//[^\n]*|/\*.*?\*/', re.DOTALL)
_INLINE_ASSEMBLY = re.compile(r"// begin inline asm.*?// end inline asm", re.DOTALL)
_FUNCTION = re.compile(r"\.(entry|func)\s*(?:\(([^)]*)\))?\s*([\w$]+)\s*(?:\(([^)]*)\))?([^{;]*)([{;])")
_VARIABLE = re.compile(
    r"(?:\.(?:extern|visible|weak)\s+)?\.(global|const|shared|local|param)\s+(?:\.align\s+\d+\s+)?"
    r"\.[a-z]+(\d+)\s+([\w$]+)(?:\[(\d*)\])?(?:\s*=\s*\{?([^};]*)\}?)?\s*"
)
_STATEMENT = re.compile(r"\s*(?:(\.loc\b[^\n]*)|([{}])|([\w$]+)\s*:(?!:)|([^;]*);)")
_INSTRUCTION = re.compile(r"(?:@(!?\s*[%\w$]+)\s+)?([\w.:]+)\s*(.*)", re.DOTALL)
_OPERAND = re.compile(r"\{[^}]*\}|\[[^\]]*\]|\([^)]*\)|[^,]+")
_LIBRARY = re.compile(r"[/\\]triton[/\\](language|experimental)[/\\]")


class SourceLine(NamedTuple):
    file: str
    number: int

    def __str__(self) -> str:
        return f"{Path(self.file).name}:{self.number}"

    @property
    def text(self) -> str:
        return linecache.getline(self.file, self.number).strip()


class Instruction(NamedTuple):
    name: str
    """With its modifiers, as in `add.rn.f32`."""
    operands: list[str]
    guard: str | None
    line: SourceLine


class Variable(NamedTuple):
    space: str
    name: str
    size: int
    """In bytes. It is 0 for the shared memory whose size the launch gives."""
    contents: bytes


@dataclass
class Scope:
    """What stands between a pair of braces. A string is a label."""

    statements: list["Instruction | Scope | str"] = field(default_factory=list)
    registers: list[str] = field(default_factory=list)
    """`%r<8>` stands for `%r0` to `%r7`."""
    variables: list[Variable] = field(default_factory=list)


class Function(NamedTuple):
    name: str
    parameters: list[str]
    results: list[str]
    body: Scope


class Module(NamedTuple):
    kernel: Function
    functions: dict[str, Function]
    variables: list[Variable]


def parse(ptx: str) -> Module:
    files = {int(number): name for number, name in re.findall(r'\.file\s+(\d+)\s+"([^"]*)"', ptx)}
    # LLVM counts the lines of inline assembly, as which Triton writes every access, as lines of the source.
    ptx = _INLINE_ASSEMBLY.sub(lambda found: re.sub(r"\.loc\b.*", "", found[0]), ptx)
    text = _COMMENT.sub(r"\1", ptx).partition(".section")[0]
    functions, kernel, outside, at = {}, "", [], 0
    while header := _FUNCTION.search(text, at):
        kind, results, name, parameters, _, opening = header.groups()
        outside.append(text[at : header.start()])
        at = header.end()
        if opening == "{":
            body, at = _body(text, at, files)
            functions[name] = Function(name, _names(parameters), _names(results), body)
            kernel = name if kind == "entry" else kernel
    variables = [_variable(found) for found in _VARIABLE.finditer("".join([*outside, text[at:]]))]
    return Module(functions[kernel], functions, variables)


def elements(operand: str) -> list[str]:
    """Those of a vector or of a call's list, or the one operand."""
    return [name for name in operand.strip("{}()").split(",") if name]


def _names(declarations: str | None) -> list[str]:
    return re.findall(r"([\w$]+)(?:\[\d+\])?\s*(?:,|$)", declarations or "")


def _variable(found: re.Match[str]) -> Variable:
    space, bits, name, count, values = found.groups()
    width = int(bits) // 8
    size = width * (1 if count is None else int(count or 0))
    numbers = (number(x.strip()) for x in (values or "").split(",") if x.strip())
    contents = b"".join((x % 256**width).to_bytes(width, "little") for x in numbers)
    return Variable(space, name, size, contents.ljust(size, b"\0"))


def number(text: str) -> int:
    """An integer, or the bits of a float that is written in hexadecimal."""
    try:
        return int(text[2:], 16) if text[:2].lower() in ("0f", "0d") else int(text.removesuffix("U"), 0)
    except ValueError:
        raise NotEmulated(f"the PTX operand {text}") from None


def _body(text: str, at: int, files: dict[int, str]) -> tuple[Scope, int]:
    """A function's statements, and where in the text they end."""
    scopes, lines = [Scope()], _Lines(files)
    while found := _STATEMENT.match(text, at):
        at = found.end()
        location, brace, label, statement = found.groups()
        if location:
            lines.move(location)
        elif brace == "{":
            scopes[-1].statements.append(inner := Scope())
            scopes.append(inner)
        elif brace and len(scopes) == 1:
            break
        elif brace:
            scopes.pop()
        elif label:
            scopes[-1].statements.append(label)
        else:
            scopes[-1].statements += _statement(statement, scopes[-1], lines.current)
    return scopes[0], at


def _statement(text: str, scope: Scope, line: SourceLine) -> Iterator[Instruction]:
    if declared := re.match(r"\.reg\s*\.\w+\s+([^.]*)$", text):
        scope.registers += "".join(declared[1].split()).split(",")
    elif variable := _VARIABLE.fullmatch(text):
        scope.variables.append(_variable(variable))
    elif not text.startswith(".pragma") and (found := _INSTRUCTION.match(text)):
        guard, name, operands = found.groups()
        guard = guard and guard.replace(" ", "")
        yield Instruction(name, _OPERAND.findall("".join(operands.split())), guard, line)


class _Lines:
    """Follows `.loc`. For code of Triton's library, such as `tl.sum`, it gives the line that called it."""

    def __init__(self, files: dict[int, str]) -> None:
        self._files = files
        self._shown_as: dict[tuple[str, ...], SourceLine] = {}
        self.current = SourceLine(files.get(1, "the kernel"), 0)

    def move(self, location: str) -> None:
        own, *callers = re.findall(r"(?:\.loc|inlined_at)\s+(\d+)\s+(\d+)\s+(\d+)", location)
        line = SourceLine(self._files.get(int(own[0]), ""), int(own[1]))
        if line.number and not _LIBRARY.search(line.file):
            self.current = line
        elif callers:
            self.current = self._shown_as.get(callers[0], self.current)
        self._shown_as[own] = self.current
