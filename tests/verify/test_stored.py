"""What users stored with release 0.1 still works. The files in data/ are as it wrote them: never rewrite one.

The reproducers for programs and for the training tools are run beside the faults that they show.
"""

from pathlib import Path

import pytest
from planted_embedding import Plain

from truestep.impl import optim
from truestep.impl.embedding import TableBatchedEmbedding
from truestep.verify.core.baseline import Baseline
from truestep.verify.embedding import fbgemm

DATA = Path(__file__).parent / "data"


def sgd_ascends(patch):
    patch.setattr(optim.SGD, "_rule", lambda param, grad, state, h: {"param": param + h.lr * grad})


def output_doubled(patch):
    forward = TableBatchedEmbedding.forward
    patch.setattr(TableBatchedEmbedding, "forward", lambda *given, **more: 2 * forward(*given, **more))


@pytest.mark.parametrize(
    ("name", "plant"),
    [
        ("optimizer-oracle", sgd_ascends),
        ("optimizer-torch-optim", sgd_ascends),
        ("embedding-built-in", output_doubled),
        ("embedding-own-class", lambda patch: patch.setattr(Plain, "fault", "mean unscaled")),
    ],
)
def test_a_stored_reproducer_follows_the_fix(name, plant, monkeypatch, exit_status):
    script = (DATA / f"{name}.py.txt").read_text()
    with monkeypatch.context() as patch:
        plant(patch)
        assert exit_status(script) == 1
    assert exit_status(script) == 0


@pytest.mark.skipif(not fbgemm.installed(), reason="FBGEMM is not installed")
def test_a_stored_reproducer_shows_fbgemms_fault(exit_status, capsys):
    assert exit_status((DATA / "embedding-fbgemm.py.txt").read_text()) == 1
    assert "where the oracle has" in capsys.readouterr().out


def test_a_stored_baseline_opens():
    first, *others = Baseline.read(DATA / "baseline-1.txt").entries
    assert (first.target, first.id) == ("torch.optim:Adamax", "derivatives/backward+differentiable")
    assert [entry.reason for entry in others] == ["reported upstream"] * 8
