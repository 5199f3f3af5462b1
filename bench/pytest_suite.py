"""The asv suite's cases for pytest-benchmark: `pytest --pyargs truestep.bench.pytest_suite`."""

from typing import Any

import pytest

from truestep.bench.suites import cases
from truestep.bench.suites.workloads import WORKLOADS


@pytest.mark.parametrize("backend", cases.BACKENDS)
@pytest.mark.parametrize("optimizer", cases.OPTIMIZERS)
@pytest.mark.parametrize("workload", WORKLOADS)
def test_step(benchmark: Any, workload: str, optimizer: str, backend: str) -> None:
    subject = cases.steady_optimizer(optimizer, backend, workload)
    param = subject.param_groups[0]["params"][0]
    before = param.detach().clone()
    benchmark.group = f"{optimizer} on {workload}"
    benchmark(subject.step)
    assert param.isfinite().all()
    assert not param.equal(before), "a step that moves nothing has been timed"
