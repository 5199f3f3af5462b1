"""`metrics.csv`, laid out as Lightning's: a sorted header, and blanks for absent values."""

import csv
import functools
import io
import itertools
import shutil
import zlib
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from truestep.impl import files
from truestep.impl.spreadsheets import cell

_REMEDY = "Put back the file that the run wrote, or move this one away to start a new one."


class Mark(NamedTuple):
    """How far a run has written, and a checksum of those rows that later columns do not change."""

    rows: int = 0
    checksum: int = 0
    columns: tuple[str, ...] = ("epoch", "step")

    def after(self, row: Mapping[str, str]) -> "Mark":
        checksum = zlib.crc32(ascii(sorted(row.items())).encode(), self.checksum)
        columns = self.columns if row.keys() <= {*self.columns} else tuple(sorted({*self.columns, *row}))
        return Mark(self.rows + 1, checksum, columns)


class MetricsFile:
    """A row is one write at the end. A new column, or the first row after a start or resume, rewrites it."""

    unwritten: tuple[Mapping[str, float], ...] = ()
    """Rows that the disk did not take. They are tried again before the next."""

    def __init__(self, path: Path) -> None:
        if path.is_dir():
            raise IsADirectoryError(f"{path} is a folder. Name a file, such as {path / 'metrics.csv'}.")
        self.path, self._mark = path.absolute(), Mark()
        self._ends_at_mark = False

    def append(self, values: Mapping[str, float]) -> None:
        self.unwritten += (values,)
        rows = [{cell(name): repr(value) for name, value in x.items()} for x in self.unwritten]
        mark = functools.reduce(Mark.after, rows, self._mark)
        ends_at_mark, self._ends_at_mark = self._ends_at_mark, False  # Until the write has succeeded.
        if ends_at_mark and mark.columns == self._mark.columns:
            self._extend(_text(mark.columns, rows))
        else:
            self._rewrite(mark.columns, rows)
        self._mark, self._ends_at_mark, self.unwritten = mark, True, ()

    def mark(self) -> list[Any]:
        """For a checkpoint, which must not reach the disk before the rows that it counts."""
        if self._mark.rows and self.path.exists():
            files.flush(self.path)
        return [self._mark.rows, self._mark.checksum, list(self._mark.columns)]

    def resume(self, saved: Iterable[Any], unwritten: Iterable[Mapping[str, float]]) -> None:
        """The file changes only with the next row. If there is none, it starts from there."""
        rows, checksum, columns = saved
        wanted, found = Mark(rows, checksum, tuple(columns)), Mark()
        if self.path.exists():
            for row in itertools.islice(self._read(), rows):
                found = found.after(row)
            if found != wanted:
                raise ValueError(
                    f"{self.path} does not begin with the {rows} rows that this run had written when it was "
                    f"saved. {_REMEDY}"
                )
        self._mark, self._ends_at_mark, self.unwritten = found, False, tuple(unwritten)

    def _extend(self, text: bytes) -> None:
        with files.naming(self.path), self.path.open("r+b", buffering=0) as file:
            end = file.seek(0, io.SEEK_END)
            try:
                while text:  # After a short write, the next one raises with the cause.
                    text = text[file.write(text) :]
            except BaseException:
                file.truncate(end)
                raise

    def _rewrite(self, columns: tuple[str, ...], new: Iterable[Mapping[str, str]]) -> None:
        old = self._read() if self._mark.rows else iter(())
        with files.replacing(self.path, sole_writer=True) as partial, partial.open("wb") as file:
            file.write(_text(columns, [{name: name for name in columns}]))
            for row in itertools.chain(itertools.islice(old, self._mark.rows), new):
                file.write(_text(columns, [row]))
            if self.path.exists() and (not self._mark.rows or _has_more(old)):
                self._keep_a_copy()

    def _keep_a_copy(self) -> None:
        """Of rows that another run wrote, or this one after its checkpoint."""
        names = (self.path.with_name(f"{self.path.name}.old{n}") for n in itertools.count(1))
        with files.replacing(next(name for name in names if not name.exists())) as partial:
            shutil.copyfile(self.path, partial)

    def _read(self) -> Iterator[dict[str, str]]:
        """Lines are decoded one at a time, so that damage after the wanted rows does no harm."""
        with self.path.open("rb") as file:
            lines = csv.reader(line.decode("utf-8-sig") for line in file)
            try:
                header = next(lines, [])
                for line in lines:
                    yield {name: text for name, text in zip(header, line, strict=False) if text}
            except UnicodeDecodeError:
                raise ValueError(
                    f"Line {lines.line_num + 1} of {self.path} is not UTF-8. {_REMEDY}"
                ) from None
            except csv.Error as error:
                raise ValueError(
                    f"Line {lines.line_num} of {self.path} is not CSV: {error}. {_REMEDY}"
                ) from None


def _has_more(rows: Iterator[Mapping[str, str]]) -> bool:
    try:
        return next(rows, None) is not None
    except ValueError:  # A line that cannot be read is still one to keep.
        return True


def _text(columns: tuple[str, ...], rows: Iterable[Mapping[str, str]]) -> bytes:
    csv.writer(text := io.StringIO()).writerows([row.get(name, "") for name in columns] for row in rows)
    return text.getvalue().encode()
