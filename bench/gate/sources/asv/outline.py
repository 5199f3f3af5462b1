"""Reads a suite's source without running it, to tell which modules a `--bench` pattern cannot match.

A module counts as a possible match whenever its source leaves that open.
"""

import ast
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from truestep.impl.spelling import did_you_mean
from truestep.verify.core.errors import CannotRun

_KINDS = r"(?:time|timeraw|track|mem|peakmem)_"
_IS_BENCHMARK = re.compile(rf"{_KINDS}|(?:Time|Timeraw|Track|Mem|PeakMem)[A-Z_]")
_MAKES_NAMES = {"setattr", "globals", "locals", "vars", "exec", "benchmark_name", "new_class"}
_EMPTY_BASES = {"object", "abc", "ABC", "Generic"}


@dataclass(eq=False)
class _Module:
    name: str
    text: str = ""
    members: set[str] = field(default_factory=set)
    """What it defines or imports that may be a benchmark or a class of them."""
    methods: set[str] = field(default_factory=set)
    imports: set[str] = field(default_factory=set)
    """The words in its imports from the suite."""
    names: set[str] = field(default_factory=set)
    """All that its benchmarks may be called, as far as the suite's source tells."""
    open_ended: bool = False
    """Whether it may have benchmarks under other names."""
    computes_params: bool = False


def left_out(suites: Iterable[Path], patterns: Sequence[str]) -> list[str]:
    """The modules that need no importing."""
    modules = [module for suite in suites for module in _read(suite)] if patterns else []
    needed = {x.name for pattern in patterns for x in _possible(modules, pattern)}
    return sorted(
        {x.name for x in modules if x.name and not any(_is_within(name, x.name) for name in needed)}
    )


def check_patterns(suite: Path, patterns: Sequence[str]) -> list[str]:
    """Refuses a pattern that cannot match. Gives a warning for each that only a computed name could."""
    modules, warnings = _read(suite) if patterns else [], []
    words = {x for module in modules for name in module.names for x in (name, *name.split("."))}
    for pattern in patterns if words else ():
        if not any(_is_written(modules, start) for start in _starts(pattern)):
            hint = did_you_mean(pattern.strip("^$"), sorted(words, key=len)[:20_000])
            if not _possible(modules, pattern):
                raise CannotRun(f"No benchmark matches {pattern!r}.{hint} --list prints the names.")
            warnings.append(
                f"Looking for {pattern!r} among the names and parameters that the benchmarks compute.{hint}"
            )
    return warnings


def python_files(package: Path) -> list[Path]:
    """With those of its subpackages. Its other folders may hold whole environments."""
    inside = [x.parent for x in sorted(package.glob("*/__init__.py")) if not x.parent.is_symlink()]
    own = [x for x in sorted(package.glob("*.py")) if x.is_file()]
    return own + [path for folder in inside for path in python_files(folder)]


def _possible(modules: Sequence[_Module], pattern: str) -> list[_Module]:
    found = []
    for start in _starts(pattern):
        plain = start.replace("\\", "").lstrip("^")
        # What begins with a module's name is in that module, whatever names the others make.
        homes = [x for x in modules if x.name and _is_within(plain, x.name)] if "." in plain else []
        any_value = not _is_about_names(modules, start)
        found += _is_written(modules, start)
        found += [x for x in homes or modules if x.open_ended or (any_value and x.computes_params)]
    return found


def _starts(pattern: str) -> list[str]:
    """Patterns of which one matches wherever this does. Each is the piece of an alternative that names a
    benchmark, or else its beginning."""
    if re.search(r"\(\?[aiLmsux-]", pattern):
        return [""]
    ungrouped = pattern
    while (shorter := re.sub(r"\\[^.]|\([^()\\]*\)|\[[^\]\\]*\]", "~", ungrouped)) != ungrouped:
        ungrouped = shorter
    found = []
    for branch in re.sub(r"\\?.(?:[*?]|\{[\d,]*\})", "~", ungrouped).split("|"):
        pieces = re.split(r"[^\w.\\^]", branch.partition("(")[0].partition("[")[0])
        found.append(next((x for x in pieces if re.search(_KINDS, x)), pieces[0]).rstrip("\\"))
    return found


def _is_about_names(modules: Sequence[_Module], start: str) -> bool:
    """And not about the values of parameters."""
    first, dot, _ = start.replace("\\", "").partition(".")
    known = {word for x in modules for word in (*x.name.split("."), *x.members)}
    return bool(start.startswith("^") or re.search(_KINDS, start) or (dot and first and first in known))


def _is_written(modules: Sequence[_Module], start: str) -> list[_Module]:
    search, in_text = re.compile(start).search, not _is_about_names(modules, start)
    return [x for x in modules if any(map(search, x.names)) or (in_text and search(x.text))]


def _is_within(name: str, module: str) -> bool:
    return name == module or name.startswith(f"{module}.")


def _read(suite: Path) -> list[_Module]:
    modules = []
    for path in python_files(suite):
        parts = path.relative_to(suite).with_suffix("").parts
        modules.append(module := _Module(".".join(parts[:-1] if parts[-1] == "__init__" else parts)))
        try:
            _fill(module, ast.parse(path.read_bytes()), suite.name)
        except (OSError, SyntaxError, ValueError, RecursionError):
            module.open_ended = True
    for module in modules:
        seen = [module]  # A class may have inherited anything from the modules that its own imports.
        for each in seen:
            seen += [x for x in modules if x.name.rpartition(".")[2] in each.imports and x not in seen]
        givers = [x for x in seen if x.methods]
        module.open_ended |= any(x.open_ended for x in givers)
        module.computes_params |= any(x.computes_params for x in seen)
        module.text += "".join(x.text for x in seen[1:] if "params" in x.text)
        methods = {method for x in givers for method in x.methods}
        own = {x for x in module.members if _IS_BENCHMARK.match(x)}
        own |= {f"{x}.{method}" for x in module.members - module.methods for method in methods}
        module.names = {f"{module.name}.{name}".lstrip(".") for name in own}
    return modules


def _fill(module: _Module, tree: ast.Module, package: str) -> None:
    module.text, foreign = ast.unparse(tree), set()
    for node in ast.walk(tree):
        match node:
            case ast.ClassDef(name=name):
                module.members.add(name)
            case ast.FunctionDef(name=name) | ast.AsyncFunctionDef(name=name) | ast.Name(name, ast.Store()):
                module.methods |= {name} if _IS_BENCHMARK.match(name) else set()
                module.members |= {name} if _IS_BENCHMARK.match(name) or name[0].isupper() else set()
            case ast.ImportFrom() | ast.Import():
                names = {(x.asname or x.name).partition(".")[0] for x in node.names}
                words = set(re.findall(r"\w+", ast.unparse(node)))
                module.open_ended |= "*" in names
                if getattr(node, "level", 0) or package in words:
                    module.members |= names
                    module.imports |= {*words, ""}
                else:
                    foreign |= names
                    module.open_ended |= any(
                        _IS_BENCHMARK.match(x) or re.search("Bench|Suite", x) for x in names
                    )
            case ast.Assign(targets, value) if any("params" in ast.unparse(x) for x in targets):
                module.computes_params |= any(isinstance(x, ast.Name) for x in ast.walk(value))
            case ast.Call(ast.Name("type"), [_, _, _]) | ast.Attribute(_, "__name__", ast.Store()):
                module.open_ended = True
        module.open_ended |= (getattr(node, "id", None) or getattr(node, "attr", None)) in _MAKES_NAMES
    bases = [ast.unparse(x) for node in ast.walk(tree) if isinstance(node, ast.ClassDef) for x in node.bases]
    module.open_ended |= any(re.split(r"\W", base)[0] in foreign - _EMPTY_BASES for base in bases)
    module.computes_params |= "parameterize" in module.text
