import json
from pathlib import Path

import pytest

from truestep.verify.optim.registry import ENTRIES

SOME = ["NAdam", "SGD", "Muon"]
THE_REST = [name for name in [*(x.name for x in ENTRIES), "Adafactor"] if name not in SOME]


@pytest.mark.parametrize(
    "names", [SOME, pytest.param(THE_REST, marks=pytest.mark.deep)], ids=["some", "rest"]
)
def test_two_ranks_equal_one_process_through_a_save_and_a_resume(names, python, tmp_path):
    done = python(Path(__file__).with_name("ranks.py"), *names, GLOO_SOCKET_IFNAME="lo")
    assert done.returncode == 0, done.stderr[-3000:]
    for rank in range(2):
        found = json.loads((tmp_path / f"{rank}.json").read_text())
        assert {tuple(case.split()[:2]) for case in found} == {
            (x, y) for x in ("DDP", "FSDP2") for y in names
        }
        assert {case: difference for case, difference in found.items() if difference} == {}
