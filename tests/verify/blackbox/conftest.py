import contextlib
import inspect
import runpy

import pytest
import torch

from truestep.verify.blackbox import examine as examining
from truestep.verify.blackbox import finder
from truestep.verify.blackbox.reach import regions
from truestep.verify.core.request import Request
from truestep.verify.core.targets import Target


@pytest.fixture
def examine(monkeypatch):
    """Verifies a target in this process, for the named properties or else for all.

    With named properties, the search for inputs that open further code runs only if it is asked for.
    """
    every = examining.RELATIONS

    find = regions.find

    def run(target, *properties, search=False, **request):
        none = regions.Regions([], [], 0)
        monkeypatch.setattr(regions, "find", find if search or not properties else lambda root: none)
        chosen = [kind for kind in every if kind.name in properties or not properties]
        monkeypatch.setattr(examining, "RELATIONS", chosen)
        told = []
        name = target if isinstance(target, str) else f"{target.__module__}:{target.__name__}"
        examining.examine(Target.parse(name), Request(**request), told.append, lambda attempt: None)
        return told[-1]

    return run


@pytest.fixture(params=["narrow", pytest.param("all", marks=pytest.mark.deep)])
def varying(request, monkeypatch):
    """Gives `fixed` for a class. Narrow, it holds all arguments at their defaults but lr and those named."""
    if request.param == "all":
        return lambda cls, *varied: {}
    monkeypatch.setattr(finder, "SHRINK_STEPS", 800)  # Enough to find the trigger, if not the fewest steps.

    def fixed(cls, *varied):
        arguments = list(inspect.signature(cls).parameters.values())[1:]
        return {x.name: x.default for x in arguments if x.name not in ("lr", *varied)}

    return fixed


@pytest.fixture
def status_of(tmp_path):
    """The exit status of a reproducer's text."""

    def run(script):
        (path := tmp_path / "reproducer.py").write_text(script)
        try:
            with contextlib.redirect_stdout(None):
                runpy.run_path(str(path))
        except SystemExit as ended:
            return ended.code
        except UnboundLocalError:  # The subject's.
            return 1
        except (NameError, SyntaxError, ImportError):
            raise
        except Exception:
            return 1
        finally:
            torch.set_default_dtype(torch.float32)
        return 0

    return run


@pytest.fixture
def write(tmp_path):
    """Writes a file of optimizers, and returns its path as text."""

    def run(code, name="mine.py"):
        (tmp_path / name).write_text(f"import torch\n{code}")
        return str(tmp_path / name)

    return run
