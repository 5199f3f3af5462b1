"""Rows of a result file, and the tables of text that the terminal, Markdown and the page share."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias, TypeVar

Results: TypeAlias = Mapping[str, Any]
"""The contents of a result file: see docs/commands.md."""
Row: TypeAlias = Mapping[str, Any]
"""An entry of one of its lists."""

WORD_COLUMNS = {"target", "verdict", "back ends", "evidence", "optimizer", "back end", "workload", "case"}
WORD_COLUMNS |= {"contender", "over", "loss curve"}
"""These are aligned left, and columns of figures right."""

_Key = TypeVar("_Key")


class Table(NamedTuple):
    title: str
    columns: list[str]
    rows: list[list[str]]


def table(title: str, rows: Iterable[Mapping[str, str]], without: Sequence[str] = ()) -> Table:
    """Each row has its cells by heading. A column that is empty in every row is left out."""
    rows = list(rows)
    names = dict.fromkeys(name for row in rows for name in row if name not in without)
    columns = [name for name in names if any(row.get(name) for row in rows)]
    return Table(title, columns, [[row.get(name, "") for name in columns] for row in rows])


def grouped(rows: Iterable[Row], key: Callable[[Row], _Key]) -> dict[_Key, list[Row]]:
    """In the order in which each key first appears."""
    groups: dict[_Key, list[Row]] = {}
    for row in rows:
        groups.setdefault(key(row), []).append(row)
    return groups
