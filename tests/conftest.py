import copy
import gc
import os
import signal
import subprocess
import sys
import warnings

import pytest
import torch

from truestep.impl.runtime import kernel_cache
from truestep.reports import console
from truestep.verify.core.errors import CannotRun
from truestep.verify.core.pool import Pool
from truestep.verify.core.results import PROPERTIES, Result, Tally
from truestep.verify.core.worker import Ended
from truestep.verify.optim.registry import ENTRIES
from truestep.verify.optim.subject import FLAGS, Subject


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Keeps what is imported from the garbage collector. Each full collection would visit all of torch."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


def pytest_sessionfinish():
    gc.unfreeze()  # Triton would report frozen objects as leaks.


@pytest.fixture(scope="session", autouse=True)
def _own_caches(pytestconfig):
    """Leaves the user's caches alone. Kernels are keyed by their source, so runs can share them."""
    root = pytestconfig.rootpath / ".kernel_cache"
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv(kernel_cache.VARIABLE, str(root / "kernels"))
        patch.setenv("TRITON_CACHE_DIR", str(root / "triton"))
        yield


@pytest.fixture(scope="session", autouse=True)
def _children_hear_ctrl_c():
    """A shell starts a background job with SIGINT ignored, which its children would inherit."""
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session", autouse=True)
def _no_progress_lines():
    """They come with the clock, and no test may depend on that."""
    console.LOG_INTERVAL_SECONDS = float("inf")


@pytest.fixture(autouse=True)
def _seeded_on_one_thread_with_torchs_defaults():
    torch.manual_seed(0)
    torch.set_num_threads(1)
    yield
    if torch.are_deterministic_algorithms_enabled():  # The black-box verifier has run in this process.
        torch.use_deterministic_algorithms(False)
        torch.compiler.set_stance("default")
    torch.set_default_dtype(torch.float32)


@pytest.fixture(params=ENTRIES, ids=lambda entry: entry.name)
def entry(request):
    return request.param


@pytest.fixture(params=[entry for entry in ENTRIES if entry.peer], ids=lambda entry: entry.name)
def paired(request):
    """An entry that torch.optim has too."""
    return request.param


@pytest.fixture(params=FLAGS)
def backend(request):
    if request.param == "fused-triton":
        pytest.importorskip("triton")
    return request.param


@pytest.fixture
def entries():
    return {entry.name: entry for entry in ENTRIES}


@pytest.fixture
def build(backend, entries):
    """Builds the named optimizer. A test that uses this runs on every back end."""
    return lambda name, params, **options: Subject(entries[name], backend).build(params, options)


@pytest.fixture
def param():
    """Makes a parameter with a gradient. Either may be a tensor, a list, or one number for all elements."""

    def make(values=1.0, grad=1.0, *, size=(3,), dtype=torch.float32):
        def tensor(x, shape):
            if isinstance(x, torch.Tensor):
                return x
            return torch.tensor(x, dtype=dtype) if isinstance(x, list) else torch.full(shape, x, dtype=dtype)

        made = tensor(values, size)
        made.grad = None if grad is None else tensor(grad, made.shape).to(made.dtype)
        return made

    return make


@pytest.fixture
def subject():
    """Makes the result of verifying a target, with every property tested and the given findings."""

    def make(*findings, target="pkg.a:One", **changes):
        tallies = {name: Tally(examples=5, moved=5) for name in PROPERTIES}
        fields = {"paths": ["loop"], "tallies": tallies, "finished": True, **changes}
        return Result(target, findings=list(findings), **fields)

    return make


@pytest.fixture
def without_workers(monkeypatch):
    """Runs the pool's jobs in this process, which is quicker and lets them see what a test has patched."""

    def run(pool, jobs, heard=lambda job: None):
        for job in jobs:
            try:
                with warnings.catch_warnings():
                    job.call(lambda told, job=job: setattr(job, "told", copy.deepcopy(told)), lambda _: None)
                job.ended = Ended()
            except CannotRun as error:
                job.ended = Ended(error=str(error))
            heard(job)

    monkeypatch.setattr(Pool, "start", lambda pool, count: None)
    monkeypatch.setattr(Pool, "run", run)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "dont_write_bytecode", sys.dont_write_bytecode)


@pytest.fixture
def exit_status():
    """Of a reproducer's text, run in this process."""

    def run(script):
        with pytest.raises(SystemExit) as ended:
            exec(script, {"__name__": "__main__"})
        return ended.value.code

    return run


@pytest.fixture
def python(tmp_path):
    """Runs Python in a process of its own, outside the checkout."""

    def run(*arguments, **variables):
        command = [sys.executable, *map(str, arguments)]
        own = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_XDIST")}
        return subprocess.run(
            command, cwd=tmp_path, env=own | variables, capture_output=True, text=True, timeout=500
        )

    return run
