"""Where benchmarks come from. A source builds, discovers, sets up and calls. Pairing and the decision are
shared, and know no source by name."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from truestep.bench.gate.builds import Builds, Environment
from truestep.bench.gate.cases import Case, Discovery
from truestep.bench.gate.revisions import Revisions, Side
from truestep.bench.gate.settings import Settings
from truestep.verify.core.progress import Progress


@dataclass(frozen=True)
class Export:
    """The measurements in the source's own format. Making this writes nothing."""

    notes: Sequence[str] = ()
    files: Callable[[], Iterable[tuple[Path, str]]] = tuple
    """Gives each file's path and text."""


class Source(Protocol):
    """The gate calls the methods in this order. `bisect` resolves, builds and discovers again for each
    step."""

    settings: Settings

    def check_patterns(self, patterns: Sequence[str]) -> list[str]:
        """Refuses a pattern that the benchmark files show to match nothing, before anything is built. Returns
        a warning for each that looks mistyped and yet may match."""

    def resolve(self, base: str | None, head: str | None, outputs: Sequence[Path]) -> Revisions:
        """No `head` is the working tree, less the `outputs`. No `base` is the head again."""

    def build(self, sides: Sequence[Side], progress: Progress) -> Builds:
        """Raises BuildFailed if a revision is at fault, and CannotRun if an environment cannot be made."""

    def discover(self, environment: Environment, patterns: Sequence[str], progress: Progress) -> Discovery:
        """On each side that was built. It may leave out what none of the `patterns` can match."""

    def export(self, cases: Sequence[Case], out: Path, *, whole_suite: bool) -> Export: ...
