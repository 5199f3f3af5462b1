"""Runs one example in a child process, so that a crash, a hang or a spoilt heap is only a finding."""

import multiprocessing
import signal
from collections.abc import Callable
from multiprocessing.connection import Connection

from truestep.verify.core.errors import Violation
from truestep.verify.core.evidence import Evidence


def forked(test: Callable[[Evidence], None], evidence: Evidence, seconds: float) -> None:
    """`test(evidence)`. This process must never have used CUDA or more than one of torch's threads."""
    context = multiprocessing.get_context("fork")
    ours, theirs = context.Pipe(duplex=False)
    child = context.Process(target=_report, args=(test, evidence, theirs), daemon=True)
    child.start()
    theirs.close()
    try:
        if not ours.poll(seconds):
            raise Violation(f"it did not finish within {seconds:g} s")
        counts, error = ours.recv()
    except EOFError:
        child.join()
        code = child.exitcode or 0
        cause = f"of {signal.Signals(-code).name}" if code < 0 else f"with status {code}"
        raise Violation(f"the process died {cause}") from None
    finally:
        child.kill()
        child.join()
        ours.close()
    vars(evidence).update(counts)
    if error:
        raise error


def _report(test: Callable[[Evidence], None], evidence: Evidence, pipe: Connection) -> None:
    error = None
    try:
        test(evidence)
    except Exception as raised:
        error = raised
    pipe.send((vars(evidence), error))
