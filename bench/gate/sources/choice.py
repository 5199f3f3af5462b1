"""Which source a repository's benchmarks come from."""

import contextlib
from collections.abc import Iterable
from pathlib import Path

from truestep.bench.gate.revisions import git
from truestep.bench.gate.sources import Source
from truestep.bench.gate.sources.asv import config as asv_config
from truestep.bench.gate.sources.asv.source import AsvSource
from truestep.bench.gate.sources.pytest.outline import Outline
from truestep.bench.gate.sources.pytest.source import PytestSource
from truestep.verify.core.errors import CannotRun

_PYTEST_SUFFIXES = (".toml", ".ini", ".cfg")
_NO_BENCHMARK = "no test that uses pytest-benchmark's `benchmark` fixture"


def choose(config: Path | None, thresholds: Iterable[str], environment: str | None) -> Source:
    """asv's, if there is a configuration for it and `config` does not name one of pytest's."""
    if config and config.suffix not in _PYTEST_SUFFIXES:
        return AsvSource(config, thresholds, environment)
    if config and not config.is_file():
        raise CannotRun(f"Cannot read {config}: there is no such file.")
    if config is None and (found := asv_config.find()):
        return AsvSource(found, thresholds, environment)
    folder, tree = config.absolute().parent.resolve() if config else Path.cwd(), None
    with contextlib.suppress(CannotRun):
        tree = Path(git(folder, "rev-parse", "--show-toplevel")).resolve()
    if tree:
        outline = Outline(tree, (folder / config.name).relative_to(tree) if config else None)
        if outline.tests:
            return PytestSource(outline, config, thresholds, environment)
    if config:
        raise CannotRun(
            f"There is {_NO_BENCHMARK} in {tree}." if tree else f"{config} is in no git repository."
        )
    also = f", and {_NO_BENCHMARK}" if tree else ", and this is no git repository"
    raise CannotRun(f"There is no asv.conf.json here{also}. Name an asv configuration with --config.")
