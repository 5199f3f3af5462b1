"""Has the builds look for their benchmarks, all at once."""

import contextlib
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from truestep.bench.gate.builds import Build
from truestep.bench.gate.link import Failed, Worker
from truestep.bench.gate.revisions import Side
from truestep.verify.core.progress import Progress

_HASH_SEED = 1
"""The same for all, so that a set has one order in every name."""


@dataclass(frozen=True)
class Search:
    build: Build
    side: Side
    request: Any
    """For the `discover` of the source's script."""
    suite: Path | None = None
    """In place of the build's."""


def run(searches: Sequence[Search], seconds: float, progress: Progress) -> list[Any | Failed]:
    """What each returns, or how it fails. `seconds` is how long one may go without announcing a module."""
    with contextlib.ExitStack() as stack:
        workers = [stack.enter_context(Worker(x.build, x.side, _HASH_SEED, x.suite)) for x in searches]
        children = []
        for worker in workers:
            worker.preload([])
        for search, worker in zip(searches, workers, strict=True):
            worker.forks_safely(seconds)
            scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True)))
            asked = worker.child(seconds, scratch, keep_output=True, task="discover", request=search.request)
            children.append(stack.enter_context(asked))
        found: list[Any] = []
        for child in children:
            try:
                found.append(child.reply(lambda what: progress(what, len(found), len(children)))["found"])
            except Failed as failure:
                found.append(failure)
        return found
