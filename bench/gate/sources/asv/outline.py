"""Reads a suite's source without running it, to tell which modules a `--bench` pattern cannot match.

A module counts as a possible match whenever its source leaves that open.
"""

import ast
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from truestep.impl.spelling import did_you_mean
from truestep.verify.core.errors import CannotRun

_KINDS = r"(?:time|timeraw|track|mem|peakmem)_"
_IS_BENCHMARK = re.compile(rf"{_KINDS}|(?:Time|Timeraw|Track|Mem|PeakMem)[A-Z_]")
_MAKES_NAMES = {"setattr", "globals", "locals", "vars", "exec", "benchmark_name", "new_class", "__name__"}


@dataclass
class _Module:
    name: str
    text: str = ""
    names: set[str] = field(default_factory=set)
    """Of the benchmarks that it defines, and of the classes that it defines or imports."""
    methods: set[str] = field(default_factory=set)
    open_ended: bool = False
    """Whether it may have benchmarks under names that are not written in it."""
    computes_params: bool = False


def left_out(suites: Iterable[Path], patterns: Sequence[str]) -> list[str]:
    """The modules that need no importing."""
    modules = [module for suite in suites for module in _read(suite)] if patterns else []
    needed = {x.name for pattern in patterns for x in _possible(modules, pattern)}
    return sorted(
        {x.name for x in modules if x.name and not any(_is_within(name, x.name) for name in needed)}
    )


def check_patterns(suite: Path, patterns: Sequence[str]) -> list[str]:
    """Refuses a pattern that cannot match. Gives a warning for each that only computed names could."""
    modules, warnings = list(_read(suite)) if patterns else [], []
    names = {name for module in modules for name in _names(module, modules)}
    for pattern in patterns if names else ():
        if not any(_is_written(x, start, modules) for x in modules for start in _starts(pattern)):
            words = {x for name in names for x in (name, *name.split("."))}
            hint = did_you_mean(pattern.strip("^$"), sorted(words)[:20_000])
            if not _possible(modules, pattern):
                raise CannotRun(f"No benchmark matches {pattern!r}.{hint} --list prints the names.")
            warnings.append(
                f"Nothing in the benchmark files matches {pattern!r}, but a computed name may.{hint}"
            )
    return warnings


def _possible(modules: Sequence[_Module], pattern: str) -> list[_Module]:
    found = []
    for start in _starts(pattern):
        named = _is_about_names(start, modules)
        written = [x for x in modules if _is_written(x, start, modules, in_text=not named)]
        # What begins with a module's name is in that module, whatever the others make.
        placed = any(
            x.name and re.match(rf"\^?{re.escape(x.name)}(\.|$)", start.replace("\\", "")) for x in modules
        )
        for module in modules:
            unknown = module.open_ended or (module.computes_params and not named)
            own = _is_within(start.replace("\\", "").lstrip("^"), module.name) and bool(module.name)
            if module in written or (unknown and (own or not placed)):
                found.append(module)
    return found


def _starts(pattern: str) -> list[str]:
    """Patterns of which one matches wherever this does, and which end before any parameters begin."""
    if re.search(r"[(\[].*\|.*[)\]]", pattern.replace("\\", "")) and not re.search(
        r"^[^(\[]*\||\|[^)\]]*$", pattern
    ):
        branches = [pattern]
    else:
        branches = pattern.split("|")
    starts = [re.match(r"\^?(?:(?:\w|\\?\.)(?![*+?{]))*", branch) for branch in branches]
    return [start[0] if start else "" for start in starts]


def _is_about_names(start: str, modules: Sequence[_Module]) -> bool:
    """And not about the values of parameters."""
    plain = start.replace("\\", "")
    first, dot, _ = plain.partition(".")
    known = {part for x in modules for part in x.name.split(".") if part}
    classes = {name for x in modules for name in x.names}
    return bool(
        plain.startswith("^") or re.search(_KINDS, plain) or first in known or (dot and first in classes)
    )


def _is_written(module: _Module, start: str, modules: Sequence[_Module], in_text: bool = True) -> bool:
    if any(re.search(start, name) for name in _names(module, modules)):
        return True
    return in_text and not start.startswith("^") and re.search(start, module.text) is not None


def _names(module: _Module, modules: Sequence[_Module]) -> Iterator[str]:
    """All that its benchmarks may be called. A class may have inherited any method that it can see."""
    prefix = f"{module.name}." if module.name else ""
    seen = {x.name: x for x in modules if x is module or _mentions(module, x)}
    for other in list(seen.values()):
        seen |= {x.name: x for x in modules if _mentions(other, x)}
    methods = {method for x in seen.values() for method in x.methods} | module.methods
    for name in module.names:
        if _IS_BENCHMARK.match(name):
            yield prefix + name
        yield from (f"{prefix}{name}.{method}" for method in methods)


def _mentions(module: _Module, other: _Module) -> bool:
    return bool(other.methods) and other.name.rpartition(".")[2] in module.text


def _is_within(name: str, module: str) -> bool:
    return name == module or name.startswith(f"{module}.")


def _read(suite: Path) -> Iterator[_Module]:
    for path in sorted(suite.rglob("*.py")):
        parts = path.relative_to(suite).with_suffix("").parts
        is_package = parts[-1] == "__init__"
        module = _Module(".".join(parts[:-1] if is_package else parts))
        try:
            tree = ast.parse(path.read_bytes())
        except (OSError, SyntaxError, ValueError, RecursionError):
            module.open_ended = True
        else:
            _fill(module, tree, suite.name)
        yield module


def _fill(module: _Module, tree: ast.Module, package: str) -> None:
    module.text = ast.unparse(tree)
    foreign: set[str] = set()
    for node in ast.walk(tree):
        match node:
            case ast.ClassDef(name=name):
                module.names.add(name)
            case (
                ast.FunctionDef(name=name)
                | ast.AsyncFunctionDef(name=name)
                | ast.Name(id=name, ctx=ast.Store())
            ):
                if _IS_BENCHMARK.match(name):
                    module.methods.add(name)
                if _IS_BENCHMARK.match(name) or name[0].isupper():
                    module.names.add(name)
            case ast.ImportFrom(names=aliases) | ast.Import(names=aliases):
                names = {(x.asname or x.name).partition(".")[0] for x in aliases}
                inside = isinstance(node, ast.ImportFrom) and (
                    node.level or _is_within(node.module or "", package)
                )
                module.open_ended |= "*" in names
                module.names |= {
                    x for x in names if inside or _IS_BENCHMARK.match(x) or "Bench" in x or "Suite" in x
                }
                foreign |= set() if inside or getattr(node, "module", "") in ("abc", "typing") else names
            case ast.Assign(targets=targets, value=value) if any("params" in ast.unparse(x) for x in targets):
                module.computes_params |= any(
                    isinstance(x, ast.Name | ast.Attribute) for x in ast.walk(value)
                )
        word = getattr(node, "id", None) or getattr(node, "attr", None)
        module.open_ended |= word in _MAKES_NAMES and (word != "__name__" or isinstance(node, ast.Attribute))
    bases = [base for node in ast.walk(tree) if isinstance(node, ast.ClassDef) for base in node.bases]
    module.open_ended |= any(re.split(r"\W", ast.unparse(base))[0] in foreign - {"abc"} for base in bases)
    module.computes_params |= bool(bases) or "parameterize" in module.text
