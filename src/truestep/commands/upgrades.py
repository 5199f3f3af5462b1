"""`record` and `changes`: what an upgrade does to a package's optimizers."""

import functools
import json
from argparse import Namespace
from collections.abc import Mapping

from truestep.commands import workers
from truestep.reports import console
from truestep.reports.run import terminal
from truestep.verify.blackbox import record_file, recording
from truestep.verify.blackbox.record_file import NotRecorded, Recorded
from truestep.verify.core import discovery, outputs, request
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
            for x in discovery.resolve(pool, given, asked)
        }
        _run(pool, jobs, "record")
    subjects = {name: job.told or NotRecorded(_failure(job)) for name, job in jobs.items()}
    untested = {name: x.untested for name, x in subjects.items() if isinstance(x, NotRecorded)}
    for name, reason in untested.items():
        print(f"not recorded  {name}: {reason}")
    arguments = record_file.Asked(options.targets, options.set, options.factory)
    outputs.write(path, record_file.text(arguments, subjects))
    print(f"Recorded {len(subjects) - len(untested)} of {len(subjects)} optimizers in {path}.")
    return "untested" if untested else "pass"


def changes(options: Namespace) -> Verdict:
    arguments, before = record_file.read(options.file)
    asked, given = _request(arguments.set, arguments.factory), list(map(Target.parse, arguments.targets))
    outputs.check_writable(*filter(None, [options.json]))
    if options.json and options.json.resolve() == options.file.resolve():
        raise CannotRun(f"--json would overwrite the record {options.file}. Choose another file.")
    with workers.pool(options) as pool:
        now = {str(each): each for each in discovery.resolve(pool, given, asked)}
        jobs = {
            name: Job(functools.partial(recording.compare, target, asked, old))
            for name, target in now.items()
            if isinstance(old := before.get(name), Recorded)
        }
        _run(pool, jobs, "changes")
    rows = []
    for name in {**before, **now}:
        differences: list[recording.Change] = []
        verdict = "new" if name not in before else "gone" if name not in now else "not recorded"
        if job := jobs.get(name):
            differences = [{"what": _failure(job), "share": None}] if job.told is None else job.told
            verdict = "changed" if differences else "same"
        rows.append({"target": name, "verdict": verdict, "changes": differences})
    terminal.show_changes(rows)
    if options.json:
        outputs.write(
            options.json, json.dumps({"format": 1, "command": "changes", "subjects": rows}, indent=1) + "\n"
        )
    verdicts = {row["verdict"] for row in rows}
    if verdicts & {"changed", "gone"}:
        return "fault"
    return "untested" if "not recorded" in verdicts or not jobs else "pass"


def _request(assignments: list[str], factory: str | None) -> request.Request:
    return request.make(fixed=request.assignments(assignments), factory=factory)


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
