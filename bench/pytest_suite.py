"""The asv suite's cases for pytest-benchmark: `pytest --pyargs truestep.bench.pytest_suite`."""

from typing import Any

import pytest

from truestep.bench.suites import cases
from truestep.bench.suites.workloads import WORKLOADS


@pytest.mark.parametrize("backend", cases.BACKENDS)
@pytest.mark.parametrize("optimizer", [*cases.OPTIMIZERS, *cases.NEWER])
@pytest.mark.parametrize("workload", WORKLOADS)
def test_step(benchmark: Any, workload: str, optimizer: str, backend: str) -> None:
    _time(benchmark, cases.steady_optimizer(optimizer, backend, workload), f"{optimizer} on {workload}")


@pytest.mark.parametrize("option", cases.STEP_OPTIONS)
@pytest.mark.parametrize("workload", WORKLOADS)
def test_option(benchmark: Any, workload: str, option: str) -> None:
    subject = cases.steady_optimizer("AdamW", "fused", workload, step_options=option)
    _time(benchmark, subject, f"AdamW's formats and clipping on {workload}")


def _time(benchmark: Any, subject: Any, group: str) -> None:
    param = subject.param_groups[0]["params"][0]
    before = param.detach().clone()
    benchmark.group = group
    benchmark(subject.step)
    assert param.isfinite().all()
    assert not param.equal(before), "a step that moves nothing has been timed"
