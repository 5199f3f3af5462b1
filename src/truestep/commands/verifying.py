"""The verifying stage of `run` and `verify`: from arguments to a request, and from results to JSON."""

import sys
from argparse import Namespace
from pathlib import Path
from typing import Any

import torch

from truestep.reports import console
from truestep.verify import verification
from truestep.verify.core import outputs, request, result_file
from truestep.verify.core.baseline import Baseline
from truestep.verify.core.errors import CannotRun
from truestep.verify.core.results import Result
from truestep.verify.core.targets import Target
from truestep.verify.core.worker import Limits
from truestep.verify.optim import registry

_USUAL_PEERS = ("AdamW", "SGD")
"""The classes of torch.optim that `run` verifies without --all-torch."""


class Verification:
    """Made before the long work starts, to find what is wrong with the request."""

    def __init__(self, options: Namespace) -> None:
        self._reproducers = options.out / "reproducers"
        self._request = request.make(
            options.targets,
            embeddings=tuple(dict.fromkeys(options.embedding)),
            peers=_peers(options),
            peers_in_full=options.command == "run" and options.all_torch,
            fixed=request.assignments(options.set),
            factory=options.factory,
            against=options.against,
            spec=options.spec,
            seed=options.seed,
            thorough=options.thorough,
            quick=options.quick,
            brief=options.command == "run" and options.quick,
            require_coverage=options.require_coverage,
            device=options.device,
            baseline=_baseline(options),
            accept=options.accept,
            shard=options.shard,
            jobs=options.jobs,
            limits=Limits(options.timeout, options.memory << 30),
        )
        self.files: dict[Path, str] = {}
        """The reproducers and the baseline, which are to be written once the findings have been shown."""

    def run(self) -> dict[str, Any]:
        """The verifier's keys of a result file. After Ctrl-C they have what was found so far."""
        with console.progress("verify") as progress:
            results = verification.verify(self._request, progress, self._show)
        found: dict[str, Any] = {"interrupted": results.interrupted}
        found["subjects"] = [self._entry(subject) for subject in results.subjects]
        if results.peers:
            found["peers"] = [self._entry(peer) for peer in results.peers]
        if checks := [row for subject in results.subjects for row in subject.checks]:
            found["checks"] = checks
        if results.baseline:
            found["stale"] = results.stale
            if self._request.accept and not results.interrupted:
                self.files[results.baseline.path] = results.baseline.text
        return found

    def _entry(self, result: Result) -> dict[str, Any]:
        entry = result_file.to_json(result, self._reproducers)
        self.files |= {Path(x["reproducer"]): x["script"] for x in entry["findings"] if x["script"]}
        return entry

    def _show(self, result: Result) -> None:
        """A line as each subject finishes, unless the one subject's findings are about to be printed."""
        asked = self._request
        if len(asked.targets) + len(asked.embeddings) != 1 or not all(x.name for x in asked.targets):
            note = " (for comparison; it does not count)" if result.target in map(str, asked.peers) else ""
            print(f"{result.verdict:<9}{result.target}{note}", file=sys.stderr, flush=True)


def _baseline(options: Namespace) -> Baseline | None:
    path: Path | None = options.baseline
    if options.accept is not None and not (path and options.accept.strip()):
        raise CannotRun("--accept needs a reason, and a --baseline file to write to.")
    if path and options.accept:
        outputs.check_writable(path)
        if not path.exists():
            return Baseline(path)
    return Baseline.read(path) if path else None


def _peers(options: Namespace) -> tuple[Target, ...]:
    if options.command != "run":
        return ()
    names = [target.rpartition(":")[2] for target in registry.targets()]
    chosen = [x for x in names if hasattr(torch.optim, x) and (options.all_torch or x in _USUAL_PEERS)]
    return tuple(Target("torch.optim", name) for name in chosen)
