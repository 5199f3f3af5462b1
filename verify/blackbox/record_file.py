"""The file that `truestep record` writes and `truestep changes` reads."""

import json
import keyword
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, TypeVar

import msgspec

from truestep.verify.core.errors import CannotRun

FORMAT = 1
STEPS = 13
NO_FINITE_RUN = f"no run of {STEPS} steps ended with finite parameters"

Count = Annotated[int, msgspec.Meta(ge=0)]
Part = TypeVar("Part")


class RecordedRun(msgspec.Struct):
    options: Mapping[str, Any]
    updates: list[list[float]]
    """For each parameter, flattened: its last value less its first."""


class Recorded(msgspec.Struct):
    """How one optimizer stepped."""

    shapes: Annotated[tuple[tuple[Count, ...], ...], msgspec.Meta(min_length=1)]
    delay: Count
    size: Annotated[float, msgspec.Meta(gt=0)]
    given: Mapping[str, Any]
    """The arguments that every run passed."""
    inputs: float
    """A checksum of the random inputs."""
    defaults: dict[str, str]
    runs: list[RecordedRun]

    def __post_init__(self) -> None:
        sizes = list(map(math.prod, self.shapes))
        numbers, names = [self.size, self.inputs], list(self.given)
        for run in self.runs:
            if list(map(len, run.updates)) != sizes:
                raise ValueError("the updates do not fit the shapes")
            numbers += [x for row in run.updates for x in row]
            names += run.options
        if not all(map(math.isfinite, numbers)):
            raise ValueError("a number is not finite")
        for name in names:  # They are written into programs.
            if not name.isidentifier() or keyword.iskeyword(name):
                raise ValueError(f"{name!r} cannot be the name of an option")


class NotRecorded(msgspec.Struct):
    untested: str
    """The reason."""


class Asked(msgspec.Struct):
    """The arguments of `truestep record`."""

    targets: Annotated[list[str], msgspec.Meta(min_length=1)]
    set: list[str] = []
    factory: str | None = None


class _Version(msgspec.Struct):
    format: int


class _Subjects(msgspec.Struct):
    subjects: dict[str, dict[str, Any]]


def text(asked: Asked, subjects: Mapping[str, Recorded | NotRecorded]) -> str:
    contents = {"format": FORMAT, "command": "record", **msgspec.structs.asdict(asked), "subjects": subjects}
    return json.dumps(msgspec.to_builtins(contents)) + "\n"


def read(path: Path) -> tuple[Asked, dict[str, Recorded | NotRecorded]]:
    try:
        found = json.loads(path.read_bytes())  # msgspec's parser refuses the Infinity of `--set limit=inf`.
    except OSError as error:
        raise CannotRun(f"Cannot read {path}: {error.strerror}.") from None
    except (ValueError, RecursionError) as error:
        raise CannotRun(f"{path} is not JSON: {error}.") from None
    if not isinstance(found, dict) or found.get("command") != "record":
        raise CannotRun(f'{path} was not written by `truestep record`: its "command" is not "record".')

    def checked(value: object, kind: type[Part], place: str = "") -> Part:
        try:
            return msgspec.convert(value, kind)
        except msgspec.ValidationError as error:
            raise CannotRun(f"{path} is damaged{place}: {error}. Record again.") from None

    if (version := checked(found, _Version).format) != FORMAT:
        raise CannotRun(f"{path} has format {version}, and this release reads {FORMAT}. Upgrade truestep.")
    subjects: dict[str, Recorded | NotRecorded] = {}
    for name, fields in checked(found, _Subjects).subjects.items():
        if "untested" in fields:
            subjects[name] = checked(fields, NotRecorded, f" at {name}")
        else:
            recorded = checked(fields, Recorded, f" at {name}")
            subjects[name] = recorded if recorded.runs else NotRecorded(NO_FINITE_RUN)
    return checked(found, Asked), subjects
