"""Stages for the tests of `make gpu-check`. A worker process imports this."""

import functools
import json
import os
import shutil
import signal
from pathlib import Path

from gpu_check.stage import NEEDS_A_GPU, Check

from truestep.impl.errors import KernelUnavailable
from truestep.verify.core.results import Finding, Result, Tally


def passes(tell, announce):
    tell(Result("subject", finished=True, properties=("oracle",), tallies={"oracle": Tally(1, 0, 1)}))


def fails(tell, announce):
    tell(Result("subject", findings=[Finding("fault", "oracle", "It is wrong", script="print('again')")]))


def passes_and_crashes(tell, announce):
    passes(tell, announce)
    os.kill(os.getpid(), signal.SIGBUS)


def unavailable(tell, announce):
    raise KernelUnavailable("Python.h is missing")


def broken(tell, announce):
    raise KeyError("its own mistake")


def silent(tell, announce):
    pass


def hangs_until_time_is_up(parent, tell, announce):
    """Keeps the result file as a kill would leave it, and then rings the stage's alarm."""
    path = Path(os.environ["PLANTED_RESULTS"])
    assert json.loads(path.read_text())
    shutil.copy(path, path.with_name("cut-off"))
    path.with_name("pid").write_text(str(os.getpid()))
    os.kill(parent, signal.SIGALRM)
    signal.pause()


def every_ending(device, seed):
    yield from (
        Check(x.__name__, x) for x in (passes, fails, passes_and_crashes, unavailable, broken, silent)
    )
    yield Check("timed, and crashes", passes_and_crashes, timed=True)
    yield Check("graph", NEEDS_A_GPU)
    yield Check("hangs", functools.partial(hangs_until_time_is_up, os.getpid()))
    yield Check("last", passes)


def good(device, seed):
    return [Check("passes", passes), Check("graph", NEEDS_A_GPU)]


def bad(device, seed):
    return [Check("fails", fails)]


def interrupted(device, seed):
    return [Check("passes", passes), Check("stopped", lambda *_: signal.raise_signal(signal.SIGTERM))]
