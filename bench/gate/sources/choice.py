"""Which source a repository's benchmarks come from."""

from collections.abc import Iterable
from pathlib import Path

from truestep.bench.gate.sources import Source
from truestep.bench.gate.sources.asv.source import AsvSource


def choose(config: Path | None, thresholds: Iterable[str], environment: str | None) -> Source:
    return AsvSource(config, thresholds, environment)
