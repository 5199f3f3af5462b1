"""One result, whatever wrote it."""

import datetime
import math
import re
from typing import Any, Literal, NamedTuple, TypeAlias

from truestep.bench.gate.direction import higher_is_better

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
    platform: str = ""
    """What the machine is, whatever its name. Empty if the file does not name the processor."""
    system: str = ""
    """Versions that `environment` leaves out, such as the kernel's. A change is only marked."""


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
    better: str = "lower"
    """Which values are: "lower", "higher", or "" if that is unknown."""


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


def platform(cpu: Any, cores: Any, gpu: Any, architecture: Any, system: Any) -> str:
    """Without what varies between the runs of one machine: its clock, its memory and its system's version."""
    name = " ".join(str(cpu or "").split())
    if name.lower() in ("", "unknown"):
        return ""
    model = re.sub(r"(?i)\s*@?\s*[\d.]+ ?[GM]Hz", "", name)
    if re.search(
        r"\d{3}", model
    ):  # Clouds hide the model's number, and then only the nominal clock tells it.
        name = model
    architecture = str(architecture or "").lower()
    architecture = {"amd64": "x86_64", "arm64": "aarch64"}.get(architecture, architecture)
    families = {"Windows": "(?i)windows", "macOS": "(?i)darwin|mac ?os|os ?x"}
    family = next((x for x, pattern in families.items() if re.search(pattern, str(system))), "")
    return ", ".join(filter(None, [hardware(name, cores, gpu), architecture, family]))


def better(unit: str, stated: Any) -> str:
    higher = higher_is_better(unit, stated if isinstance(stated, bool) else None)
    return "" if higher is None else "higher" if higher else "lower"
