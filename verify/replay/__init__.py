"""Replays results that were recorded from other projects against the built-in components."""

import importlib
import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple

from msgspec import Struct

from truestep.impl.errors import KernelUnavailable
from truestep.verify.core.errors import CannotRun, Violation
from truestep.verify.replay.recorded import Malformed, parse

_UPSTREAMS = ("fbgemm", "paddle", "lightning", "torchtnt")
"""The modules that replay a file, each named as its "upstream" begins. Each has the type of its cases,
`Recorded`, and `replay(case, device)`, which raises a Violation or returns the reasons for departing."""


class Replayed(NamedTuple):
    name: str
    verdict: Literal["same", "departs", "differs", "unreadable"]
    reason: str | None


class _Named(Struct):
    name: Any


class _Header(Struct):
    upstream: str
    cases: list[_Named]
    version: Any = ""


@dataclass(frozen=True)
class Recording:
    path: Path
    upstream: str
    cases: list[dict[str, Any]]
    replayer: Any

    @classmethod
    def read(cls, path: Path) -> "Recording":
        try:
            contents = json.loads(path.read_bytes())  # msgspec's decoder refuses NaN, which a result may be.
            header = parse(contents, _Header)
        except OSError as error:
            raise CannotRun(f"Cannot read {path}: {error.strerror}.") from None
        except (ValueError, RecursionError) as error:
            raise CannotRun(f"{path} is not JSON: {error}.") from None
        except Malformed as error:
            raise CannotRun(f"{path} is not a recordings file: {error}.") from None
        module = next((x for x in _UPSTREAMS if header.upstream.strip().lower().startswith(x)), None)
        if module is None:
            known = ", ".join(_UPSTREAMS)
            raise CannotRun(
                f"{path} was recorded from {header.upstream!r:.60}. Only {known} can be replayed."
            )
        versions = header.version.values() if isinstance(header.version, dict) else [header.version]
        title = f"{header.upstream} {' and '.join(map(str, versions))}".strip()
        shared = {"event_columns": contents["event_columns"]} if "event_columns" in contents else {}
        cases = [shared | case for case in contents["cases"]]
        return cls(path, title, cases, importlib.import_module(f"{__name__}.{module}"))

    def results(self, device: str = "cpu") -> Iterator[Replayed]:
        """A case that cannot be read does not stop the others."""
        for case in self.cases:
            name = str(case["name"])
            try:
                reasons = self.replayer.replay(parse(case, self.replayer.Recorded), device)
            except KernelUnavailable:
                raise
            except Malformed as error:
                yield Replayed(name, "unreadable", str(error))
            except Violation as error:
                yield Replayed(name, "differs", str(error))
            except Exception as error:
                yield Replayed(name, "differs", f"it raised {type(error).__name__}: {error}")
            else:
                yield Replayed(name, "departs" if reasons else "same", "; ".join(reasons) or None)
