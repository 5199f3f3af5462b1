"""Figures in words, and users' text made safe for where it goes."""

import functools
import math
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

import jinja2
from markupsafe import Markup

_SCALES = {
    "seconds": ((1, "s"), (1e-3, "ms"), (1e-6, "µs"), (1e-9, "ns")),
    "bytes": ((1e9, "GB"), (1e6, "MB"), (1e3, "kB"), (1, "B")),
}


def quantity(value: float | None, unit: str | None) -> str:
    if value is None or not math.isfinite(value):
        return ""
    value = float(f"{value:.3g}")
    if unit not in _SCALES:
        return f"{value:g} {unit if unit not in (None, 'unit') else ''}".rstrip()
    size, name = next((x for x in _SCALES[unit] if abs(value) >= x[0]), _SCALES[unit][-1])
    return f"{value / size:.4g} {name}"


def change(ratio: float | None) -> str:
    if ratio is None:
        return ""
    return f"{ratio:.3g}×" if ratio >= 2 else f"{100 * (ratio - 1):+.1f}%"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}" if count == 1 or noun.endswith("s") else f"{count:,} {noun}s"


def printable(text: str) -> str:
    """With nothing that a terminal would obey, and no half of a character."""
    return text if text.isprintable() else "".join(x if x.isprintable() else repr(x)[1:-1] for x in text)


def clipped(text: str, most: int) -> str:
    """The start and the end of a long text."""
    return text if len(text) <= most else f"{text[: most // 2]}…{text[-(most // 2) + 1 :]}"


def code(text: str) -> str:
    """As inline code in Markdown."""
    ticks = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{ticks} {printable(text)} {ticks}"


def markdown(text: str) -> str:
    """On one line, with nothing that Markdown or a forge would turn into markup, a link or a mention."""
    escaped = re.sub(
        r"[\\`*_\[\]<>|&~$#!]|:(?=//|\w+:)|(?<=www)\.", lambda found: "\\" + found[0], " ".join(text.split())
    )
    return escaped.replace("@", "@\N{WORD JOINER}")


def markdown_table(columns: Sequence[str], rows: Iterable[Iterable[str]]) -> list[str]:
    cells = [columns, ["---"] * len(columns), *(map(markdown, row) for row in rows)]
    return [f"| {' | '.join(row)} |" for row in cells]


def _breakable(text: str) -> Markup:
    """HTML in which a line may break between a module, its class and the arguments, or in a long path."""
    return Markup("<wbr>").join(re.split(r"(?<=:)(?=\w)|(?<=\w)(?=\()|(?<=[\w.]{10}[._])(?=[a-z]{3})", text))


@functools.cache
def template(name: str) -> jinja2.Template:
    """One of this package's HTML templates, which escape all that they are given."""
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["breakable"] = _breakable
    return environment.get_template(name)
