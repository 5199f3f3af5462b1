"""The verifying part of `run` and `verify`."""

from argparse import Namespace
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from truestep.commands import workers
from truestep.reports import console
from truestep.verify import components
from truestep.verify.blackbox import sweep
from truestep.verify.core import outputs, request
from truestep.verify.core import reproducers as probe_results
from truestep.verify.core.baseline import Baseline
from truestep.verify.core.errors import CannotRun
from truestep.verify.core.results import Result, overall
from truestep.verify.core.targets import Target
from truestep.verify.optim import registry, results
from truestep.verify.optim import sweep as built_in


class Verification:
    """Made before the long work starts, to find what is wrong with the request."""

    def __init__(self, options: Namespace) -> None:
        self._options = options
        fixed = request.assignments(options.set)
        self._request = request.make(
            fixed,
            options.factory,
            options.against,
            options.spec,
            options.seed,
            options.thorough,
            options.device,
        )
        everything = [*(entry.target for entry in registry.ENTRIES), *registry.WITHOUT_ORACLE]
        if not (fixed or options.factory or options.against or options.spec):
            everything += components.TARGETS.values()
        given = [Target.parse(text) for text in options.targets or ([] if options.embedding else everything)]
        self._given = [target for target in given if not components.named_by(target)]
        self._parts = list(dict.fromkeys(filter(None, map(components.named_by, given))))
        if not self._given and (fixed or options.factory or options.against or options.spec):
            raise CannotRun("--set, --factory, --against and --spec apply only to optimizers.")
        self._baseline = None
        if options.accept is not None and not (options.baseline and options.accept.strip()):
            raise CannotRun("--accept needs a reason, and a --baseline file to write to.")
        if path := options.baseline:
            self._baseline = Baseline(path) if options.accept and not path.exists() else Baseline.read(path)
            if options.accept:
                outputs.check_writable(path)
        self.interrupted = False

    def run(self) -> dict[str, Any]:
        """The verifying part of a result file. After Ctrl-C it has what was found so far."""
        options, asked = self._options, self._request
        outcomes: list[results.Outcome] = []
        with workers.pool(options) as pool:
            everything = sweep.resolve(pool, self._given, asked) if self._given else []
            targets = workers.shard(options, everything)
            entries = [entry for entry in registry.ENTRIES if entry.target in map(str, targets)]
            shown = targets if options.command == "run" else []
            peers = [Target("torch.optim", x.name) for x in shown if hasattr(torch.optim, x.name)]
            ours = replace(asked, sample=5) if options.quick else asked
            probing = sweep.Sweep(
                pool, [*((x, _witnessed(x, ours)) for x in targets), *((x, asked) for x in peers)]
            )
            depth = "thorough" if asked.thorough else "fixed" if options.quick else "usual"
            names, embeddings = (workers.shard(options, x) for x in (self._parts, options.embedding))
            others = components.Sweep(names, embeddings, options.timeout, asked.device, asked.seed, depth)
            try:
                with console.progress("parts") as progress:
                    others.run(pool.jobs, progress)
                if entries and not (asked.fixed or asked.factory):
                    with console.progress("oracle") as progress:
                        built_in.sweep(
                            entries,
                            outcomes,
                            device=asked.device,
                            seed=asked.seed,
                            depth=depth,
                            jobs=pool.jobs,
                            progress=progress,
                        )
                if targets:
                    with console.progress("verify") as progress:
                        probing.run(progress)
            except KeyboardInterrupt:
                self.interrupted = True
        subjects, theirs = probing.subjects[: len(targets)], probing.subjects[len(targets) :]
        subjects = [*subjects, *others.subjects]

        found: dict[str, Any] = {}
        if baseline := self._baseline:
            if options.accept and not self.interrupted:
                outputs.write(baseline.path, baseline.accepting(subjects, options.accept))
                baseline = Baseline.read(baseline.path)
            subjects = list(map(baseline.applied_to, subjects))
            found["stale"] = baseline.stale(subjects, [*map(str, everything), *self._other_targets()])
        reproducers = options.out / "reproducers"
        found["subjects"] = [_merged(subject, outcomes, reproducers) for subject in subjects]
        if theirs:
            found["peers"] = [probe_results.to_json(subject, reproducers) for subject in theirs]
        if outcomes:
            found["checks"] = list(map(results.row, outcomes))
        return found

    def _other_targets(self) -> list[str]:
        return [
            *(components.TARGETS[name] for name in self._parts),
            *map(components.embedding_target, self._options.embedding),
        ]


def _witnessed(target: Target, asked: request.Request) -> request.Request:
    """A built-in optimizer that has no oracle is held against torch's, unless the user names a reference."""
    if str(target) in registry.WITHOUT_ORACLE and not (asked.spec or asked.against or asked.factory):
        return replace(asked, against=Target("torch.optim", target.name))
    return asked


def _merged(subject: Result, outcomes: list[results.Outcome], reproducers: Path) -> dict[str, Any]:
    """A built-in optimizer has been checked from outside, like any other, and against its witnesses."""
    found = probe_results.to_json(subject, reproducers)
    if own := [outcome for outcome in outcomes if outcome.claim.subject.entry.target == subject.target]:
        found["verdict"] = overall([subject.verdict, *(outcome.verdict for outcome in own)])
        found["findings"] = results.findings(own, reproducers) + found["findings"]
        found["evidence"] = "its oracle" + " and torch.optim" * bool(own[0].claim.subject.entry.peer)
    return found
