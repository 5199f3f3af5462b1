"""Finds the keys that a subject requires in its parameter groups, from its errors and its source."""

import difflib
import inspect
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch.optim import Optimizer

from truestep.verify.blackbox.execution import Raised
from truestep.verify.blackbox.source_code import text_of
from truestep.verify.core.signature import GROUP, Signature

_GROUP = r"\b(?:\w*group\w*|g|pg)"


def source_of(cls: Callable[..., Any]) -> str:
    """That of the class and its bases, but for torch's own."""
    owners = cls.__mro__ if inspect.isclass(cls) else [cls]
    return "\n".join(text_of(owner) for owner in owners if owner not in (Optimizer, object))


def supplied(cls: Callable[..., Any], signature: Signature, errors: Iterable[Raised]) -> Iterator[Signature]:
    """The signature with the key that an error asks for, once for each value that the key may have."""
    source = source_of(cls)
    words = (word for error in errors for word in re.findall(r"\w+", f"{error.message} {error.line}"))
    for key in dict.fromkeys(words):
        if GROUP + key not in signature.given and _is_required(key, source, signature):
            values, certain = _values(key, source)
            for value in values:
                others = tuple(x for x in values if x != value) if certain else ()
                yield signature.giving(GROUP + key, value, others, certain=certain)
            return


def _read(key: str) -> str:
    """A pattern for the expression that reads the key from a group."""
    return rf"""{_GROUP}(?:\[["']{key}["']\]|\.get\(["']{key}["']\))"""


def _is_required(key: str, source: str, signature: Signature) -> bool:
    """A key is missing by mistake if the constructor should have set it, and nothing shows otherwise."""
    if key == "params" or key in signature.defaults or key in signature.given:
        return False
    stored = rf"""{_read(key)} *[-+*]?=(?!=)|setdefault\(["']{key}["']"""
    if re.search(stored, source):
        return False
    if re.search(rf"""["']{key}["'] (not )?in {_GROUP}\b""", source):
        return True
    if not re.search(_read(key), source) or difflib.get_close_matches(key, signature.defaults, cutoff=0.8):
        return False
    prose = " ".join(re.findall(r'(?s:""".*?""")|\braise .*', source))
    return bool(re.match("(use|is)_", key) or re.search(rf"\b{key}\b", prose))


def _values(key: str, source: str) -> tuple[tuple[Any, ...], bool]:
    """Those to try, and whether the source shows that they are valid."""
    names = [_read(key), *(rf"\b{x}" for x in re.findall(rf"(\w+) = {_read(key)}", source))]
    value = f"(?:{'|'.join(names)})"
    compared = re.findall(rf"""{value} (?:[=!]= (["']\w+["'])|(?:not )?in ([(\[{{].*?[)\]}}]))""", source)
    if strings := re.findall(r"""["'](\w+)["']""", " ".join(x + y for x, y in compared)):
        return tuple(dict.fromkeys(strings)), True
    if re.match("(use|is)_", key) or re.search(rf"\bif (not )?{value}(:| and | or | else )", source):
        return (True, False), True
    return (2, 0.5, "layer"), False
