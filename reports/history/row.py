"""One result, whatever wrote it."""

import datetime
import math
from typing import Any, Literal, NamedTuple, TypeAlias

Status: TypeAlias = Literal["ok", "failed", "skipped"]


class Run(NamedTuple):
    """What the results of one run share."""

    source: str
    machine: str
    hardware: str
    environment: str
    commit: str
    date: float
    """The commit's if it is known, or else the run's. In seconds since 1970."""
    message: str = ""


class Result(NamedTuple):
    benchmark: str
    status: Status
    value: float = math.nan
    low: float = math.nan
    high: float = math.nan
    unit: str = ""
    version: str = ""
    measured: float = math.nan
    verdict: str = ""
    note: str = ""


Rows: TypeAlias = list[tuple[Run, list[Result]]]


def number(value: Any) -> float:
    """NaN for null. Anything but a number is an error in the file."""
    if value is None:
        return math.nan
    if not isinstance(value, int | float):
        raise ValueError(f"{value!r:.40} stands where a number belongs")
    return float(value)


def seconds(date: str | None) -> float:
    if not date:
        return math.nan
    parsed = datetime.datetime.fromisoformat(date)
    return parsed.replace(tzinfo=parsed.tzinfo or datetime.UTC).timestamp()


def hardware(cpu: Any, cores: Any, gpu: Any) -> str:
    parts = [cpu, cores and f"{cores} cores", gpu != "none" and gpu]
    return ", ".join(str(part) for part in parts if part)
