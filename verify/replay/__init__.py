"""Replays results that were recorded from other projects against the built-in parts."""

import importlib
import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from truestep.impl.errors import KernelUnavailable
from truestep.verify.core.errors import CannotRun, Violation
from truestep.verify.replay.recorded import Fields, Malformed, Result

_UPSTREAMS = ("fbgemm", "paddle", "lightning", "torchtnt")
"""The modules that replay a file, each named as its "upstream" begins."""


@dataclass(frozen=True)
class Recording:
    path: Path
    upstream: str
    contents: Fields
    replayer: Any

    @classmethod
    def read(cls, path: Path) -> "Recording":
        try:
            contents = json.loads(path.read_bytes(), object_hook=Fields)
        except OSError as error:
            raise CannotRun(f"Cannot read {path}: {error.strerror}.") from None
        except (ValueError, RecursionError) as error:
            raise CannotRun(f"{path} is not JSON: {error}.") from None
        if not (
            isinstance(contents, dict) and isinstance(contents.get("cases"), list) and "upstream" in contents
        ):
            raise CannotRun(f'{path} is no recordings file, which has "upstream" and a list "cases".')
        upstream = str(contents["upstream"])
        module = next((x for x in _UPSTREAMS if upstream.strip().lower().startswith(x)), None)
        if module is None:
            raise CannotRun(
                f"{path} was recorded from {upstream!r:.60}. Only {', '.join(_UPSTREAMS)} can be replayed."
            )
        for number, case in enumerate(contents["cases"], 1):
            if not (isinstance(case, dict) and "name" in case):
                raise CannotRun(f'{path}: case {number} is not an object with a "name".')
        version = contents.get("version", "")
        versions = version.values() if isinstance(version, dict) else [version]
        title = f"{upstream} {' and '.join(map(str, versions))}".strip()
        return cls(path, title, Fields(contents), importlib.import_module(f"{__name__}.{module}"))

    def results(self, device: str = "cpu") -> Iterator[Result]:
        """A case that cannot be read does not stop the others."""
        for name, replay in self.replayer.cases(self.contents, device):
            try:
                departure = replay()
            except KernelUnavailable:
                raise
            except Malformed as error:
                yield Result(name, "unreadable", str(error))
            except Violation as error:
                yield Result(name, "differs", str(error))
            except Exception as error:
                yield Result(name, "differs", f"it raised {type(error).__name__}: {error}")
            else:
                yield Result(name, "departs" if departure else "same", departure)
