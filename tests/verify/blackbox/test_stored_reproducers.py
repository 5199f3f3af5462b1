"""Version 0.1 wrote the reproducers in data/, for torch 2.13. Never rewrite them."""

from pathlib import Path

import pytest
import torch

SCRIPTS = sorted((Path(__file__).parent / "data").glob("*.py.txt"))
each_script = pytest.mark.parametrize("path", SCRIPTS, ids=lambda path: path.name.partition(".")[0])


@pytest.mark.skipif(not torch.__version__.startswith("2.13."), reason="the faults are torch 2.13's")
@each_script
def test_it_still_shows_its_fault(path, status_of):
    assert status_of(path.read_text()) == 1


@each_script
def test_it_passes_on_the_built_in_class(path, status_of):
    assert (
        status_of(path.read_text().replace("from torch.optim import", "from truestep.impl.optim import")) == 0
    )
