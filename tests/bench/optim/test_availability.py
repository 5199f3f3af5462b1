"""A `fused` argument does not mean that the class has that back end on every device."""

import pytest
import torch

from truestep.bench import verdict
from truestep.bench.measure import harness
from truestep.bench.optim import targets
from truestep.bench.optim.comparison import comparison
from truestep.bench.optim.workload import SharedTensors, Workload

SOURCE = """
import torch

class Mine(torch.optim.SGD):
    def __init__(self, params, lr=0.1, fused=False):
        super().__init__(params, lr)
        self.wants_fused = fused

    def step(self, closure=None):
        param = self.param_groups[0]["params"][0]
        if {when}:
            {statement}
        super().step()
"""


def bench(text):
    (target,) = targets.load([text], {})
    tensors = SharedTensors(Workload("test", [(300,), (5,)], "float32", 1), "cpu", 0)
    rows = [row.as_json() for row in comparison(target, tensors).run("cpu", harness.Effort(0, 1), 0)]
    return rows, verdict.of_results({"timings": rows, "interrupted": False})


@pytest.mark.parametrize("target", ["torch.optim:Adagrad", "truestep.impl.optim:Adagrad"])
def test_torchs_refusal_of_a_device_is_no_fault(target, monkeypatch):
    scope = torch.optim.Optimizer.__init__.__globals__
    monkeypatch.setitem(scope, "_get_fused_kernels_supported_devices", lambda: ["cuda", "xpu"])
    rows, overall = bench(target)
    (refused,) = [row for row in rows if row["verdict"] != "pass"]
    assert (refused["library"], refused["backend"], refused["verdict"]) == ("torch", "fused", "untested")
    assert "unavailable on cpu" in refused["reason"]
    assert (refused["seconds"], overall) == (None, "pass")


@pytest.mark.parametrize(
    ("when", "statement", "expected"),
    [
        ("self.wants_fused", "raise RuntimeError('fused needs CUDA')", "pass"),
        ("self.wants_fused", "assert param.is_cuda, 'for GPUs only'", "pass"),
        ("True", "raise RuntimeError('it needs CUDA')", "untested"),
        ("self.wants_fused", "raise RuntimeError('oops')", "untested"),
        ("self.wants_fused", "param + torch.ones_like(param, device='meta')", "untested"),
        ("self.wants_fused", "{}['cpu']", "untested"),
        ("self.wants_fused and param.numel() > 100", "raise RuntimeError('too large for cpu')", "untested"),
        ("self.wants_fused", "param.data.add_(1)", "fault"),
    ],
)
def test_only_a_refusal_of_the_device_is_excused(when, statement, expected, tmp_path):
    (path := tmp_path / "mine.py").write_text(SOURCE.format(when=when, statement=statement))
    assert bench(f"{path}:Mine")[1] == expected
