"""Who gets a time, and how the figures relate. No test here depends on how long anything takes."""

import dataclasses

import pytest
import torch

from truestep.bench.measure import footprint, streaming
from truestep.bench.measure.timing import Timing
from truestep.bench.optim import comparison
from truestep.bench.optim.comparison import Effort, compare
from truestep.bench.optim.contenders import contenders
from truestep.impl import optim
from truestep.verify.core.devices import using_threads

SIZES = (5, 64, 300, 1000, 4096, 20_000)


@pytest.fixture
def race(param, monkeypatch):
    """Compares with scripted times: contender i takes i + 1 seconds, and the best bare pass half of one."""

    def scripted(calls, **_):
        seconds = {key: key + 1.0 if isinstance(key, int) else 0.5 if key == "C" else 0.7 for key in calls}
        return {key: Timing(value, value, value, 1) for key, value in seconds.items()}

    def run(entry, dtype=torch.float32):
        params = [param(0.0, torch.randn(size), size=(size,), dtype=dtype) for size in SIZES]
        results = compare(contenders(entry, "cpu"), params, Effort(0, 1), seed=0)
        return {f"{result.library} {result.backend}": result for result in results}

    monkeypatch.setattr(comparison, "take_turns", scripted)
    return run


def test_every_path_of_both_libraries_takes_part(entry, race):
    results = race(entry)
    names = ["truestep loop", "truestep foreach", "truestep fused-cpu", "torch loop", "torch foreach"]
    names += ["torch fused"] * (entry.name in ("Adagrad", "Adam", "AdamW", "SGD"))
    assert list(results) == (names if entry.peer else names[:3])
    assert {result.verdict for result in results.values()} == {"pass"}


def test_on_a_large_workload_only_fused_paths_enter(entries):
    def names(name):
        return [str(subject) for subject in contenders(entries[name], "cpu", fused_only=True)]

    assert names("Adam") == ["Adam (fused-cpu)", "torch.optim.Adam (fused-cpu)"]
    assert names("Adadelta") == ["Adadelta (fused-cpu)"]


def test_the_figures(entries, race):
    fused = race(entries["Adam"])["truestep fused-cpu"]
    moved = 7 * 4 * sum(SIZES)  # Four tensors are read, and three written.
    assert (fused.seconds, fused.speedup, fused.peak_extra_bytes) == (3, 4 / 3, 0)
    assert (fused.bytes_per_second, fused.limit_bytes_per_second) == (moved / 3, moved / 0.5)


def _does_nothing(self, step):
    pass


def _skips_the_end_of_the_largest_tensor(self, step):
    largest = max(self.param_groups[0]["params"], key=torch.numel)
    last = largest[-1].clone()
    step(self)
    if largest.numel() == SIZES[-1]:
        largest[-1] = last


def _leaves_nan_everywhere(self, step):
    step(self)
    for weight in self.param_groups[0]["params"]:
        for tensor in (weight, *self.state[weight].values()):
            tensor.fill_(torch.nan)


def _raises(self, step):
    raise RuntimeError("no kernel image")


@pytest.mark.parametrize(
    "fault", [_does_nothing, _skips_the_end_of_the_largest_tensor, _leaves_nan_everywhere, _raises]
)
def test_a_wrong_contender_gets_no_time_and_is_nobodys_baseline(entries, race, fault):
    class Peer(torch.optim.SGD):
        def step(self):
            step = torch.optim.SGD.step
            return fault(self, step) if self.defaults["foreach"] is False else step(self)

    results = race(dataclasses.replace(entries["SGD"], peer=Peer))
    wrong = results.pop("torch loop")
    assert (wrong.verdict, wrong.seconds, wrong.speedup, wrong.bytes_per_second) == (
        "fault",
        None,
        None,
        None,
    )
    assert wrong.reason
    assert {result.verdict for result in results.values()} == {"pass"}
    assert results["truestep loop"].speedup == results["torch foreach"].seconds == 5


def test_a_wrong_rule_of_our_own_gets_no_time(entries, race, monkeypatch):
    monkeypatch.setattr(optim.Adagrad, "_rule", lambda p, g, state, h: {"sum": g * g, "param": p - h.lr * g})
    timed = [name for name, result in race(entries["Adagrad"]).items() if result.seconds]
    assert timed == ["torch loop", "torch foreach", "torch fused"]


def test_a_step_too_small_to_see_gets_no_time(entries, race):
    results = race(dataclasses.replace(entries["SGD"], timed_with={"lr": 1e-30}))
    assert {(result.verdict, result.seconds) for result in results.values()} == {("untested", None)}


@pytest.mark.skipif(
    not torch.__version__.startswith("2.13.") or "AVX" not in torch.backends.cpu.get_cpu_capability(),
    reason="the fault was recorded with torch 2.13 on x86",
)
def test_torchs_fused_sgd_gets_no_time_in_bfloat16(entries, race):
    results = race(entries["SGD"], torch.bfloat16)
    assert [name for name, result in results.items() if result.seconds is None] == ["torch fused"]


def test_the_footprint_is_the_peak_and_not_the_sum():
    def step():
        for _ in range(3):
            torch._foreach_add([torch.empty(1000)], 1.0)

    found = footprint.measure(step, "cpu")
    assert 8000 <= found.peak_extra_bytes < 8100
    assert found.foreach_calls == 3


@pytest.mark.parametrize("threads", [1, 2])
def test_a_bare_pass_changes_no_value(threads):
    grads, *written = [[torch.randn(size) for size in (3, 17, 200_001)] for _ in range(3)]
    before = [tensor.clone() for column in (grads, *written) for tensor in column]
    with using_threads(threads):
        for bare_pass in streaming.bare_passes(grads, written).values():
            bare_pass()
    assert all(map(torch.equal, before, (tensor for column in (grads, *written) for tensor in column)))


def test_a_bare_pass_reaches_every_byte(monkeypatch):
    monkeypatch.setattr(streaming, "_SOURCE", streaming._SOURCE.replace("= job->zero", "= 255"))
    grads = [torch.randint(1, 255, (size,), dtype=torch.uint8) for size in (3, 130, 600_001)]
    written = [[torch.zeros_like(grad) for grad in grads] for _ in range(2)]
    streaming.bare_passes(grads, written)["C"]()
    assert all(all(map(torch.equal, grads, column)) for column in written)
