import math
from unittest import mock

import pytest
import torch

from truestep.bench import pytest_suite
from truestep.bench.suites import cases, newer, step, workloads
from truestep.impl import optim
from truestep.verify.optim.registry import ENTRIES


@pytest.mark.parametrize(
    ("name", "tensors", "elements"),
    [("resnet50", 161, 25_557_032), ("gpt2", 148, 124_439_808), ("many-small", 1000, 256_000)],
)
def test_the_shapes_add_up_to_the_real_models(name, tensors, elements):
    shapes = workloads.WORKLOADS[name]
    assert (len(shapes), sum(map(math.prod, shapes))) == (tensors, elements)


def test_the_seed_decides_the_values():
    def values(seed):
        params = workloads.parameters("many-small", torch.bfloat16, seed=seed)
        return torch.stack([*params, *(x.grad for x in params)])

    assert values(1).dtype == torch.bfloat16
    assert torch.equal(values(1), values(1))
    assert not torch.equal(values(1), values(2))
    assert len(values(1).unique(dim=0)) == 2000


@pytest.mark.parametrize("size", [100_004, 200_006, 350_000])
def test_a_large_tensor_repeats_its_first_values_to_its_end(size):
    workloads.randomise([tensor := torch.full([size], torch.nan)], 0)
    assert torch.equal(tensor[100_003:], tensor[:-100_003])


def test_the_suites_time_what_the_registry_lists():
    listed = {**cases.OPTIMIZERS, **{name: {} for name in cases.NEWER}}
    assert {entry.name: entry.timed_with for entry in ENTRIES} == listed


def test_asv_times_a_steady_step_however_often_it_sets_up():
    case, suite = ("Adam", "fused", "many-small"), step.Step()
    cases.steady_optimizer.cache_clear()
    for _ in range(2):
        suite.setup(*case)
        suite.time_step(*case)
    suite.peakmem_step(*case)
    assert {state["step"].item() for state in suite.optimizer.state.values()} == {5}
    assert suite.optimizer.backend().name == "fused-cpu"


def test_a_case_of_the_pytest_benchmark_suite_times_the_step_that_it_names():
    benchmark = mock.Mock(side_effect=lambda step: step())
    pytest_suite.test_step(benchmark, "many-small", "AdamW", "fused")
    optimizer = benchmark.call_args.args[0].__self__
    assert (type(optimizer).__name__, optimizer.backend().name) == ("AdamW", "fused-cpu")


@pytest.mark.deep
def test_the_pytest_benchmark_suite_runs(python):
    chosen = ["-k", "test_step and small-AdamW", "--benchmark-disable"]
    run = python("-m", "pytest", "--pyargs", "truestep.bench.pytest_suite", *chosen)
    assert "3 passed" in run.stdout, run.stdout + run.stderr


def test_asv_times_the_format_that_a_case_names():
    case, suite = ("state-8bit", "many-small", "cpu"), newer.Options()
    suite.setup(*case)
    suite.time_step(*case)
    assert suite.track_state_bytes(*case) == 2 + 2 * 2 / 64 + 4 / 256


def test_asv_skips_what_an_older_commit_lacks(monkeypatch):
    cases.steady_optimizer.cache_clear()
    monkeypatch.delattr(optim, "Lamb")
    monkeypatch.setattr(optim, "AdamW", torch.optim.AdamW)
    with pytest.raises(NotImplementedError, match="no Lamb"):
        newer.Optimizers().setup("Lamb", "fused", "many-small", "cpu")
    with pytest.raises(NotImplementedError, match="no max_grad_norm"):
        newer.Options().setup("clipping", "many-small", "cpu")
