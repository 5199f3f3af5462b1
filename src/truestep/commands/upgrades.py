"""`record` and `changes`: what an upgrade does to a package's optimizers."""

import functools
import json
from argparse import Namespace
from collections.abc import Mapping
from typing import Any

from truestep.commands import workers
from truestep.reports import console
from truestep.reports.run import terminal
from truestep.verify.blackbox import recording, sweep
from truestep.verify.core import outputs, request
from truestep.verify.core.errors import CannotRun
from truestep.verify.core.pool import Job, Pool
from truestep.verify.core.results import Verdict
from truestep.verify.core.targets import Target


def record(options: Namespace) -> Verdict:
    path = options.json or options.out / "record.json"
    asked = _request(options.set, options.factory)
    given = list(map(Target.parse, options.targets))
    outputs.check_writable(path)
    with workers.pool(options) as pool:
        jobs = {
            str(x): Job(functools.partial(recording.record, x, asked))
            for x in sweep.resolve(pool, given, asked)
        }
        _run(pool, jobs, "record")
    subjects = {name: job.told or {"untested": _failure(job)} for name, job in jobs.items()}
    head = {"format": recording.FORMAT, "command": "record", "targets": options.targets}
    outputs.write(
        path,
        json.dumps({**head, "set": options.set, "factory": options.factory, "subjects": subjects}) + "\n",
    )
    untested = {name: old["untested"] for name, old in subjects.items() if "untested" in old}
    for name, reason in untested.items():
        print(f"not recorded  {name}: {reason}")
    print(f"Recorded {len(subjects) - len(untested)} of {len(subjects)} optimizers in {path}.")
    return "untested" if untested else "pass"


def changes(options: Namespace) -> Verdict:
    found = recording.read(options.file)
    asked, before = _request(found.get("set", []), found.get("factory")), found["subjects"]
    outputs.check_writable(*filter(None, [options.json]))
    if options.json and options.json.resolve() == options.file.resolve():
        raise CannotRun(f"--json would overwrite the record {options.file}. Choose another file.")
    with workers.pool(options) as pool:
        now = {str(each): each for each in sweep.resolve(pool, found["targets"], asked)}
        recorded = [name for name in now if "runs" in before.get(name, ())]
        jobs = {x: Job(functools.partial(recording.compare, now[x], asked, before[x])) for x in recorded}
        _run(pool, jobs, "changes")
    rows = []
    for name in {**before, **now}:
        differences: list[dict[str, Any]] = []
        verdict = "new" if name not in before else "gone" if name not in now else "not recorded"
        if job := jobs.get(name):
            differences = job.told["changes"] if job.told else [{"what": _failure(job), "share": None}]
            verdict = "changed" if differences else "same"
        rows.append({"target": name, "verdict": verdict, "changes": differences})
    if options.json:
        outputs.write(
            options.json, json.dumps({"format": 1, "command": "changes", "subjects": rows}, indent=1) + "\n"
        )
    terminal.show_changes(rows)
    verdicts = {row["verdict"] for row in rows}
    return (
        "fault"
        if verdicts & {"changed", "gone"}
        else "untested"
        if "not recorded" in verdicts or not jobs
        else "pass"
    )


def _request(assignments: list[str], factory: str | None) -> request.Request:
    return request.make(request.assignments(assignments), factory, None, None, 0, False, "cpu")


def _run(pool: Pool, jobs: Mapping[str, Job], stage: str) -> None:
    with console.progress(stage) as progress:
        pool.run(
            list(jobs.values()), lambda _: progress("", sum(bool(x.ended) for x in jobs.values()), len(jobs))
        )
    for job in jobs.values():
        if job.ended and (problem := job.ended.error or job.ended.bug):
            raise CannotRun(problem)


def _failure(job: Job) -> str:
    return f"it {job.ended and job.ended.death}"
