import multiprocessing
import os
import runpy
import sys

import pytest

ON_EVERY_BACKEND = ("NAdam", "SGD")
"""One has a step count and a scalar of its own, and the other has neither."""


@pytest.hookimpl(tryfirst=True)
def pytest_itemcollected(item):
    """A test of every optimizer on every back end runs by default on the loop, and for two on the others."""
    given = item.callspec.params if hasattr(item, "callspec") else {}
    entry = given.get("entry") or given.get("paired")
    if entry and entry.name not in ON_EVERY_BACKEND and given.get("backend", "loop") != "loop":
        item.add_marker(pytest.mark.deep)


@pytest.fixture
def forked(tmp_path):
    """Runs a script once for each list of arguments, all at the same time, and returns the exit codes.

    A fork saves importing torch again. On a machine with a GPU, autograd cannot run in one.
    """

    def child(script, arguments):
        os.chdir(tmp_path)
        sys.argv = [str(script), *map(str, arguments)]
        runpy.run_path(str(script), run_name="__main__")

    def run(script, *argument_lists):
        fork = multiprocessing.get_context("fork")
        children = [fork.Process(target=child, args=(script, x), daemon=True) for x in argument_lists]
        for each in children:
            each.start()
        for each in children:
            each.join(timeout=300)
            each.kill()
        return [each.exitcode for each in children]

    return run
