"""What the machine lacks, and what a subject's module sets for the process, are no faults of its step."""

import importlib.util
import sys

import pytest
import torch

from truestep.verify.core import targets
from truestep.verify.core.errors import CannotRun, blaming


def test_a_gpu_that_is_too_small_is_not_blamed_on_the_subject():
    with pytest.raises(CannotRun, match=r"out of memory \(step"), blaming("the loop"), blaming("step()"):
        raise torch.OutOfMemoryError("Tried to allocate 8 GiB")


@pytest.mark.parametrize(
    "line", ["set_default_device('meta')", "set_default_device('cuda')", "set_default_dtype(torch.bfloat16)"]
)
def test_an_import_leaves_the_defaults_as_they_were(tmp_path, monkeypatch, line):
    monkeypatch.setattr(sys, "path", list(sys.path))
    (path := tmp_path / "script.py").write_text(f"import torch\ntorch.{line}\nMine = torch.optim.SGD")
    target = targets.Target(str(path), "Mine")
    targets.load(target)
    assert torch.ones(1).type() == "torch.FloatTensor"
    exec(target.import_code("Subject"), {"sys": sys, "importlib": importlib})  # As a reproducer does.
    assert torch.ones(1).type() == "torch.FloatTensor"
