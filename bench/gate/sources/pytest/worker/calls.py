"""Finds, sets up and calls pytest benchmarks for the worker.

The worker collects, and forks inside pytest's session. Each child then runs one test, from the setup of its
fixtures to their teardown. An address has the `session` that collects the test, its `file`, and what
`items.py` knows it by.
"""

from __future__ import annotations

import contextlib
import json
import os
import re
import runpy
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

_HERE = Path(__file__).parent
_collected: Any = None
"""The worker's session, if it has collected before it forks."""


def _part(name: str) -> Any:
    return runpy.run_path(str(_HERE / f"{name}.py"))


_items = _part("items")


def _layout(suite: str) -> Any:
    return json.loads(Path(suite, ".truestep.json").read_text())


def _collect(suite: str, session: Any, files: list[str], then: Callable[[Any], Any], **options: Any) -> Any:
    """Gives what `then` returns, which is called inside the session."""
    return _part("session")["collect"](Path(suite), session, files, _part("fixture"), then, **options)


def preload(suite: str, addresses: list[Any], ready: Callable[[], None]) -> None:
    """A process has one session. If the tests need several, each child starts its own."""

    def serve(session: Any) -> None:
        global _collected
        _collected = session
        session.listed = _items["describe"](session, addresses)
        ready()

    for name in [x for x in os.environ if x.startswith("PYTEST_XDIST_")]:  # If a test has started the gate.
        del os.environ[name]
    sys.path[:0] = [str(Path(suite, x)) for x in _layout(suite)["paths"]]
    if addresses and all(x["session"] == addresses[0]["session"] for x in addresses):
        with contextlib.suppress(Exception, SystemExit):  # A child meets the error again, and reports it.
            _collect(suite, addresses[0]["session"], sorted({x["file"] for x in addresses}), serve)
    elif addresses:
        with contextlib.suppress(Exception):
            __import__("pytest")
    if _collected is None:
        ready()


def discover(suite: str, request: Any, announce: Callable[[str], None]) -> dict[str, Any]:
    def found(session: Any) -> dict[str, Any]:
        errors = [*session.broken.values(), *session.skipped.values()]
        return {
            "started": True,
            "tests": [described for described, _ in _items["describe"](session)],
            "broken": session.broken,
            "skipped": {file: str(reason) for file, reason in session.skipped.items()},
            "foreign": sorted(session.foreign),
            "missing": sorted({*filter(None, map(_missing, errors))}),
        }

    announce("starting pytest")
    try:
        return dict(_collect(suite, request["session"], request["files"], found, announce=announce))
    except BaseException as error:  # Such as a conftest.py's.
        broken, missing = dict.fromkeys(request["files"], error), [*filter(None, [_missing(error)])]
        return {
            "started": False,
            "tests": [],
            "broken": broken,
            "skipped": {},
            "foreign": [],
            "missing": missing,
        }


def _missing(error: BaseException | None) -> str | None:
    """The module for want of which it was raised."""
    while error is not None:
        if named := re.search(r"(?:No module named|could not import) '([\w.]+)'", str(error)):
            return named[1]
        error = error.__cause__ or error.__context__
    return None


def measure(suite: str, address: Any, turns: Any) -> bool:
    def run(session: Any) -> bool:
        if error := session.broken.get(address["file"]):
            raise error
        if address["file"] in session.skipped:
            return False
        item = _items["find"](address, session.listed or _items["describe"](session, [address]))
        try:
            return bool(session.run(item, turns))
        except ModuleNotFoundError as error:
            if error.name and error.name.partition(".")[0] not in sys.modules:
                error.msg += ". If it is not the project's, add its package to [tool.truestep] requirements"
            raise

    os.environ["PYTEST_DEBUG_TEMPROOT"] = str(Path.cwd())  # For tmp_path. The gate removes this folder.
    if _collected is None:
        return bool(_collect(suite, address["session"], [address["file"]], run))
    os.chdir(_collected.folder)
    return run(_collected)
