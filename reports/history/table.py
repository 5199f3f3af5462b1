"""Finds result files, and reads them into one table."""

import contextlib
import functools
import json
import os
import re
import subprocess
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from truestep.reports.history import from_asv, from_pytest, from_truestep
from truestep.reports.history.row import Result, Rows, Run
from truestep.verify.core.errors import CannotRun
from truestep.verify.core.progress import Progress, silent

MOST_BYTES = 128 << 20
_ORDER = ["benchmark", "source", "machine", "hardware", "environment", "unit"]
COLUMNS = [*_ORDER, "version", "commit", "date", "measured", "status", "value", "low", "high"]
COLUMNS += ["verdict", "note", "message", "file", "platform", "system", "better"]

_NUMBERS = ("date", "measured", "value", "low", "high")
_DESCRIPTIONS = ("benchmarks.json", "machine.json")
_LAST_DATE = 9e9


@dataclass(frozen=True)
class Reading:
    table: pd.DataFrame
    files: int
    skipped: Sequence[tuple[str, str]]
    """Each file that was left out, and why."""


def read(paths: Sequence[Path], progress: Progress = silent) -> Reading:
    skipped: list[tuple[str, str]] = []
    found = list(
        {os.path.realpath(path): path for given in paths for path in _files(given, skipped)}.values()
    )
    columns: dict[str, list[Any]] = {name: [] for name in COLUMNS}
    described, files = functools.cache(_described), 0
    shared: dict[str, str] = {}  # One copy of each text, however many files repeat it.
    for done, path in enumerate(found):
        if done % 50 == 0:
            progress(path.name, done, len(found))
        try:
            rows = _rows(path, described)
        except _Unreadable as error:
            skipped.append((str(path), str(error)))
            continue
        files += bool(rows)
        for run, results in rows:
            for name, value in zip((*Run._fields, "file"), (*run, str(path)), strict=True):
                columns[name] += [value] * len(results)
            for name, values in zip(Result._fields, zip(*results, strict=True), strict=False):
                columns[name] += values if name in _NUMBERS else map(shared.setdefault, values, values)
    table = pd.DataFrame({name: _column(name, columns.pop(name)) for name in COLUMNS})
    table = table.sort_values([*_ORDER, "date", "measured"], kind="stable", ignore_index=True)
    return Reading(_with_messages(table, paths), files, skipped)


class _Unreadable(Exception):
    pass


def _files(given: Path, skipped: list[tuple[str, str]]) -> Iterator[Path]:
    if not given.exists():
        raise CannotRun(f"There is no file or folder {given}.")
    if not given.is_dir():
        yield given
        return

    def refused(error: OSError) -> None:
        skipped.append((str(error.filename), str(error.strerror)))

    for folder, folders, names in os.walk(given, onerror=refused):
        # Results never lie in a Python environment, or in what `asv publish` has made.
        foreign = {"pyvenv.cfg", "asv-env-info.json", "asv.js"} & {*names}
        folders[:] = [] if foreign else sorted(set(folders) - {".git", "truestep-gate"})
        listed = (Path(folder, name) for name in sorted(names) if name.lower().endswith(".json"))
        yield from (path for path in listed if not (foreign and folder != str(given)) and not path.is_fifo())


def _load(path: Path) -> Any:
    try:
        with path.open("rb") as file:
            if (
                os.fstat(file.fileno()).st_size > MOST_BYTES
                or len(raw := file.read(MOST_BYTES + 1)) > MOST_BYTES
            ):
                raise _Unreadable(f"it is larger than {MOST_BYTES >> 20} MiB")
        return json.loads(raw)
    except OSError as error:
        raise _Unreadable(error.strerror) from None
    except RecursionError:
        raise _Unreadable("it is nested too deeply") from None
    except ValueError as error:
        raise _Unreadable(f"it is cut short, or is not JSON: {error}") from None


def _described(folder: Path) -> dict[str, dict[str, Any]]:
    """A fault in this file is reported when its turn comes."""
    with contextlib.suppress(_Unreadable, AttributeError):
        return {name: x for name, x in _load(folder / "benchmarks.json").items() if isinstance(x, dict)}
    return {}


def _rows(path: Path, described: Callable[[Path], Mapping[str, Any]]) -> Rows:
    data = _load(path)
    try:
        if isinstance(data, dict):
            if from_asv.recognises(data):
                folder = path.absolute().parent
                return from_asv.read(data, described(folder.parent) or described(folder))
            for reader in (from_pytest, from_truestep):
                if reader.recognises(data):
                    rows: Rows = reader.read(data)
                    return rows
            if (path.name in _DESCRIPTIONS and "version" in data) or data.get("command") == "bisect":
                return []
    except KeyError as error:
        raise _Unreadable(f"it lacks {error}") from None
    except (ValueError, TypeError, AttributeError, IndexError, OverflowError, RecursionError) as error:
        raise _Unreadable(str(error) if type(error) is ValueError else f"it is damaged: {error}") from None
    raise _Unreadable("it is no result file of asv, pytest-benchmark or truestep")


def _column(name: str, values: list[Any]) -> Any:
    if name not in _NUMBERS:
        whole = {x: x.encode(errors="backslashreplace").decode() for x in set(values)}
        return pd.Categorical(list(map(whole.get, values)), sorted(set(whole.values())))
    numbers = np.array(values, dtype=float)
    if name in ("date", "measured"):
        milliseconds = np.round(1000 * np.where(np.abs(numbers) < _LAST_DATE, numbers, np.nan))
        return pd.to_datetime(milliseconds, unit="ms", utc=True)
    return numbers


def _with_messages(table: pd.DataFrame, paths: Sequence[Path]) -> pd.DataFrame:
    """Results that lie in the project's own repository get their commits' subjects."""
    commits = [x for x in table["commit"].cat.categories if re.fullmatch("[0-9a-f]{40,64}", x)]
    known = table[table["message"] != ""].drop_duplicates("commit")
    subjects = dict(zip(known["commit"], known["message"], strict=True))
    command = [
        "git",
        "log",
        "--no-walk",
        "--ignore-missing",
        "--no-show-signature",
        "--format=%H %s",
        "--stdin",
    ]
    for folder in {path if path.is_dir() else path.parent for path in paths} if commits else ():
        with contextlib.suppress(OSError, subprocess.SubprocessError):
            given = "\n".join(commits).encode()
            done = subprocess.run(command, cwd=folder, input=given, capture_output=True, timeout=20)
            subjects |= dict(x.partition(" ")[::2] for x in done.stdout.decode(errors="replace").split("\n"))
    subjects.pop("", None)
    return table.assign(message=table["commit"].map(lambda x: subjects.get(x, "")).astype("category"))
