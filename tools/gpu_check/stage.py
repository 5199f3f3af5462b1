"""Runs a stage's checks until its time is up, and rewrites its result file whenever one has news."""

import contextlib
import itertools
import json
import os
import re
import signal
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from truestep.bench import verdict as verdicts
from truestep.verify.core import outputs, result_file
from truestep.verify.core.errors import CannotRun
from truestep.verify.core.pool import Job, Pool
from truestep.verify.core.results import Result, overall
from truestep.verify.core.worker import Call, Limits
from truestep.verify.optim.machine_code import warm_up

NOT_RUN = "not run"
NEEDS_A_GPU = "it needs a GPU"
LEFT_OUT = "the rehearsal leaves it out"

_LIMITS = Limits(seconds=240, memory_bytes=32 << 30)
_MOST_JOBS = 8


@dataclass(frozen=True)
class Check:
    """It runs in a process of its own, since after one illegal access every call to CUDA fails."""

    name: str
    call: Call | str
    """It tells a Result, or lists of rows by their key in a result file. A text says why it is not run."""
    timed: bool = False
    """Whether it needs the machine to itself. Its process then also runs code that is not truestep's."""


@dataclass
class Row:
    check: Check
    job: Job | None
    verdict: str
    reason: str | None

    @property
    def timings(self) -> Mapping[str, list[dict[str, Any]]]:
        """Its rows of a result file, if it is timed."""
        return self.job.told if self.job and isinstance(self.job.told, Mapping) else {}


class _TimeIsUp(BaseException):
    pass


class Stage:
    def __init__(
        self, name: str, checks: Sequence[Check], setting: Mapping[str, Any], out: Path, only: re.Pattern[str]
    ) -> None:
        self.name, self.path, self._setting = name, out / f"{name}.json", setting
        self.seconds, self.interrupted = 0.0, False
        self.rows = []
        for check in checks:
            if isinstance(check.call, str):
                self.rows.append(Row(check, None, NOT_RUN, check.call))
            elif not only.search(check.name):
                self.rows.append(Row(check, None, NOT_RUN, "--only leaves it out"))
            else:
                job = Job(check.call, warm_up=warm_up)
                self.rows.append(Row(check, job, *_judged(job, timed=check.timed)))
        self._written: set[Path] = set()

    @property
    def counted(self) -> list[Row]:
        return [row for row in self.rows if row.job]

    @property
    def verdict(self) -> str:
        return overall(row.verdict for row in self.counted) if self.counted else NOT_RUN

    def run(
        self, jobs: int | None, started: float, seconds: float, show: Callable[["Stage", Row], None]
    ) -> None:
        """Returns soon after `seconds` have passed since `started`, whatever the checks are doing."""
        rows = {id(row.job): row for row in self.counted}

        def heard(job: Job) -> None:
            row = rows[id(job)]
            row.verdict, row.reason = _judged(job, timed=row.check.timed)
            self._write(started)
            if job.ended:
                show(self, row)

        self._write(started)
        jobs = jobs or min(len(os.sched_getaffinity(0)), _MOST_JOBS)
        try:
            with Pool(jobs, _LIMITS, self._setting["device"]) as pool, _until(started + seconds):
                for timed, alike in itertools.groupby(self.counted, lambda row: row.check.timed):
                    waiting = [row.job for row in alike if row.job]
                    for together in [[job] for job in waiting] if timed else [waiting]:
                        pool.run(together, heard)
        except _TimeIsUp:
            self._stop("the stage's time was up before it finished")
        except KeyboardInterrupt:
            self.interrupted = True
            self._stop("the run was interrupted before it finished")
        except CannotRun as error:
            self._stop(str(error))
        self._write(started)

    def _stop(self, why: str) -> None:
        for row in self.counted:
            assert row.job
            row.verdict, row.reason = _judged(row.job, timed=row.check.timed, unfinished=why)

    def _write(self, started: float) -> None:
        """In the format of truestep's own result files, so that `truestep report` reads it."""
        self.seconds = time.monotonic() - started
        found: dict[str, Any] = {
            "format": 1,
            "command": "run",
            "stage": self.name,
            "verdict": self.verdict,
            "seconds": round(self.seconds, 1),
            "interrupted": not all(row.job.ended for row in self.rows if row.job),
            "environment": self._setting,
            "stage_checks": [
                {"name": x.check.name, "verdict": x.verdict, "reason": x.reason} for x in self.rows
            ],
            "subjects": [],
        }
        for row in self.rows:
            for key, entries in row.timings.items():
                found.setdefault(key, []).extend(entries)
            if row.job and isinstance(row.job.told, Result):
                named = replace(row.job.told, target=f"{self.name}: {row.check.name}")
                entry = result_file.to_json(named, self.path.with_name("reproducers"))
                found["subjects"].append(entry | {"verdict": row.verdict})
        for finding in (x for entry in found["subjects"] for x in entry["findings"] if x["script"]):
            if (path := Path(finding["reproducer"])) not in self._written:
                outputs.write(path, finding["script"])
                self._written.add(path)
        outputs.write(self.path, json.dumps(found, indent=1, allow_nan=False) + "\n")


def _judged(job: Job, *, timed: bool, unfinished: str = "it has not finished") -> tuple[str, str | None]:
    """A fault stands, whatever happens later. A pass needs the check to have returned."""
    verdict, reason = _told(job.told)
    if verdict == "fault":
        return verdict, reason
    if job.ended is None:
        return "untested", unfinished
    if job.ended.death:
        return "untested" if job.ended.exhausted or timed else "fault", f"it {job.ended.death}"
    if job.ended.bug:
        return "untested", f"the check itself failed: {job.ended.bug}"
    return ("untested", job.ended.error) if job.ended.error else (verdict, reason)


def _told(told: Result | Mapping[str, list[dict[str, Any]]] | None) -> tuple[str, str | None]:
    if isinstance(told, Result):
        verdict = told.verdict
        reasons = [finding.summary for finding in told.findings if finding.kind == verdict]
    else:
        verdict = verdicts.of_results({"interrupted": False, **(told or {})})
        rows = [row for entries in (told or {}).values() for row in entries if row.get("counts", True)]
        reasons = [
            f"{row.get('backend') or row.get('contender') or row['target']}: {row['reason']}"
            for row in rows
            if row["verdict"] == verdict
        ]
    return verdict, None if verdict == "pass" else next(iter(reasons), "it tested too little")


@contextlib.contextmanager
def _until(deadline: float) -> Iterator[None]:
    """Raises _TimeIsUp in the block, which only waits for other processes."""

    def stop(*_: object) -> None:
        raise _TimeIsUp

    if (left := deadline - time.monotonic()) <= 0:
        stop()
    before = signal.signal(signal.SIGALRM, stop)
    signal.setitimer(signal.ITIMER_REAL, left)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, before)
