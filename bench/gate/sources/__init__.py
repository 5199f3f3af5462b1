"""Where benchmarks come from. A source builds, discovers, sets up and calls. Pairing and the decision are
shared, and know no source by name."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from truestep.bench.gate.builds import Builds
from truestep.bench.gate.cases import Case, Discovery
from truestep.bench.gate.settings import Settings
from truestep.verify.core.progress import Progress


@dataclass(frozen=True)
class Export:
    """The measurements in the source's own format. Making this writes nothing."""

    notes: Sequence[str] = ()
    files: Callable[[], Iterable[tuple[Path, str]]] = tuple
    """Gives each file's path and text."""


class Source(Protocol):
    """The gate calls the methods once each, in this order."""

    settings: Settings
    calls: Path
    """The script that sets up and calls benchmarks in a build's Python. `worker.py` says what it defines."""

    def build(
        self, base: str | None, head: str | None, outputs: Sequence[Path], progress: Progress
    ) -> Builds:
        """No `head` is the working tree, less the `outputs`. No `base` is the head again."""

    def discover(self) -> Discovery: ...

    def export(self, cases: Sequence[Case], out: Path, *, whole_suite: bool) -> Export: ...
