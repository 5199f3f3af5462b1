import json
from pathlib import Path

import pytest

DEEP = [(3, "quick"), (4, "quick"), (2, "deep"), (4, "deep")]


@pytest.mark.parametrize(
    ("ranks", "depth"), [(2, "quick"), *(pytest.param(*x, marks=pytest.mark.deep) for x in DEEP)]
)
def test_ranks_equal_one_process(ranks, depth, python, tmp_path):
    done = python(Path(__file__).with_name("ranks.py"), ranks, depth, GLOO_SOCKET_IFNAME="lo")
    assert done.returncode == 0, done.stderr[-3000:]
    for rank in range(ranks):
        found = json.loads((tmp_path / f"{rank}.json").read_text())
        assert {"training", "same_bits", "wrapped", "resumes"} <= {case.split()[0] for case in found}
        assert {case: difference for case, difference in found.items() if difference} == {}
