"""`gate`."""

import dataclasses
import datetime
import json
import signal
import time
from argparse import Namespace
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from truestep.bench.gate import asv_results, builds, calibration, cases, config, outcome, revisions
from truestep.bench.gate.rounds import Rounds
from truestep.reports import console, gate
from truestep.verify.core import outputs
from truestep.verify.core.errors import CannotRun
from truestep.verify.core.results import Verdict

FORMAT = 1
_SECONDS_A_CASE, _LEAST_SECONDS = 15, 180


@revisions.outside_hooks()
def execute(options: Namespace) -> Verdict:
    if options.calibrate and options.head is not None:
        raise CannotRun("--calibrate compares a revision with itself. Give one, or none.")
    if not options.calibrate and options.base is None:
        raise CannotRun("Give the BASE to compare with, as in `truestep gate main`.")
    base, head = (None, options.base) if options.calibrate else (options.base, options.head)
    project = config.load(options.config, options.threshold)
    wanted = list(map(config.pattern, options.bench))
    out, name = options.out.absolute(), "calibration" if options.calibrate else "gate"
    as_json = (options.json or out / f"{name}.json").absolute()
    as_markdown = (options.markdown or out / f"{name}.md").absolute()
    outputs.check_writable(as_json, as_markdown, out / "asv" / "benchmarks.json")

    before = signal.signal(signal.SIGTERM, signal.default_int_handler)  # A cancelled job cleans up too.
    try:
        with builds.workplace(project):
            source = revisions.resolve(project, base, head, [out, as_json, as_markdown])
            environments = builds.environments(project, "head", options.environment)
            with console.progress("build") as progress:
                progress(f"{source.base.name} and {source.head.name}", 0, 1)
                made = builds.build(project, source, options.environment)
            result = _heading(source, environments)
            found = cases.discover(project, made, source.work_tree, wanted)
            if project.check and not (options.skip_check or options.calibrate):
                with console.progress("check") as progress:
                    progress(" ".join(project.check), 0, 1)
                    result["check"] = builds.check(made["head"], project.check)
                if result["check"]["verdict"] == "fault":
                    found = []
            result |= _measure(options, Rounds(project, made, source), found)
    finally:
        signal.signal(signal.SIGTERM, before)

    result["verdict"] = outcome.overall(result["cases"], result["check"])
    if options.calibrate and result["calibration"]["red"]:
        result["verdict"] = "fault"
    try:
        if found and not options.calibrate and not result["interrupted"]:
            history = project.folder / project.conf.results_dir
            result["notes"] += _store(made, found, out / "asv", history, whole=not wanted)
        result["notes"] += ["The run was interrupted."] * result["interrupted"]
        outputs.write(as_json, json.dumps(result, indent=1, allow_nan=False) + "\n")
        outputs.write(as_markdown, gate.markdown(result))
    finally:
        gate.show(result)
    if result["interrupted"]:
        raise KeyboardInterrupt
    verdict: Verdict = result["verdict"]
    return verdict


def _heading(source: revisions.Source, environments: Sequence[Any]) -> dict[str, Any]:
    notes = ["The base and the head are the same commit."] * (source.base.commit == source.head.commit)
    if source.work_tree is None:
        notes.append(
            'The revisions are those of the "repo" in the configuration, and not of a checkout here.'
        )
    if others := ", ".join(env.name for env in environments[1:]):
        notes.append(f"Only {environments[0].name} was measured. --environment chooses another: {others}.")
    return {
        "format": FORMAT,
        "command": "gate",
        "date": datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"),
        "machine": asv_results.machine(),
        "environment": environments[0].name,
        "base": dataclasses.asdict(source.base),
        "head": dataclasses.asdict(source.head),
        "check": None,
        "notes": notes,
    }


def _measure(options: Namespace, rounds: Rounds, found: Sequence[cases.Case]) -> dict[str, Any]:
    budget = options.budget or max(_LEAST_SECONDS, _SECONDS_A_CASE * len(found))
    result: dict[str, Any] = {"budget": budget, "interrupted": False}
    began = time.monotonic()
    with console.progress("measure") as progress:
        if options.calibrate:
            result["calibration"] = calibration.calibrate(rounds, found, budget, progress)
        else:
            try:
                rounds.run(found, budget, progress)
            except KeyboardInterrupt:
                result["interrupted"] = True
    described = [outcome.describe(case, len(found)) for case in found]
    return {**result, "seconds": time.monotonic() - began, "cases": described}


def _store(
    made: Mapping[builds.Side, builds.Build],
    found: Sequence[cases.Case],
    out: Path,
    history: Path,
    *,
    whole: bool,
) -> list[str]:
    """All goes into `out`. The project's own results get the files that they lack, and none is replaced.
    A part of the suite stays out of them, or asv would take its commits for done."""
    kept = []
    for path, contents, lasting in asv_results.files(made, found):
        targets = {(out / path).resolve(), *[(history / path).resolve()] * (lasting and whole)}
        for target in targets:
            if target.exists() and target == (history / path).resolve():
                kept += [path.name] * (path.name not in ("benchmarks.json", "machine.json"))
            else:
                outputs.check_writable(target)
                outputs.write(target, contents)
    return [f"{history} keeps its own {name}. This run's is in {out}." for name in kept]
