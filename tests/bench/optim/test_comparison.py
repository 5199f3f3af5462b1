"""Who gets a time, and how the figures relate. No test here depends on how long anything takes."""

import dataclasses
import os

import pytest
import torch

from truestep.bench.measure import harness
from truestep.bench.measure.timing import Duration
from truestep.bench.optim import targets, timings
from truestep.bench.optim.comparison import comparison
from truestep.bench.optim.workload import SharedTensors, Workload
from truestep.impl import optim
from truestep.impl.runtime import native

SIZES = (5, 64, 300, 1000, 4096, 20_000)
QUICKEST_PASS = "bare pass in C, prefetch 256"


@pytest.fixture
def timed(monkeypatch):
    """Lists who is timed. The n-th call takes n seconds, and the best bare pass half of one."""
    names = []

    def scripted(calls, **_):
        names.append(list(calls))
        seconds = {name: 0.7 if "bare pass" in name else n for n, name in enumerate(calls, 1)} | {
            QUICKEST_PASS: 0.5
        }
        return {name: Duration(*[seconds[name]] * 3, 1) for name in calls}

    monkeypatch.setattr(harness, "take_turns", scripted)
    return names


def shared(dtype="float32"):
    return SharedTensors(Workload("test", [(size,) for size in SIZES], dtype, 1), "cpu", 0)


@pytest.fixture
def race(timed):
    def run(entry, dtype="float32", *, tensors=None, effort=harness.CAREFUL, fixed=None):
        (target,) = targets.load([entry.target], fixed or {})
        found = comparison(dataclasses.replace(target, entry=entry), tensors or shared(dtype))
        return {"{library} {backend}".format(**row.labels): row for row in found.run("cpu", effort, 0)}

    return run


def test_every_back_end_of_both_libraries_takes_part(entry, race):
    results = race(entry)
    names = ["truestep loop", "truestep foreach", "truestep fused-cpu", "torch loop", "torch foreach"]
    names += ["torch fused"] * (entry.name in ("Adagrad", "Adam", "AdamW", "SGD"))
    assert list(results) == (names if entry.peer else names[:3])
    assert {result.verdict for result in results.values()} == {"pass"}


@pytest.mark.parametrize(
    ("exceeded", "optimizer", "expected"),
    [
        ([], "SGD", "truestep fused-cpu, torch fused"),
        ([], "Adadelta", "truestep fused-cpu, torch loop, torch foreach"),
        (["_LARGE"], "Adadelta", "truestep fused-cpu"),
        (
            ["_LARGE"],
            "AdamW",
            "truestep loop, truestep foreach, truestep fused-cpu, torch loop, torch foreach, torch fused",
        ),
        (["_LARGE", "_HUGE"], "AdamW", "truestep fused-cpu, torch fused"),
    ],
)
def test_a_brief_run_leaves_out_the_slow_back_ends(timed, monkeypatch, exceeded, optimizer, expected):
    for limit in exceeded:
        monkeypatch.setattr(timings, limit, sum(SIZES) - 1)
    monkeypatch.setattr(timings, "cold_start", lambda *_: 0)
    chosen = targets.load([f"truestep.impl.optim:{optimizer}"], {})
    rows = timings.measure(chosen, [shared().workload], device="cpu", effort=harness.BRIEF)["timings"]
    assert ", ".join(f"{row['library']} {row['backend']}" for row in rows if row["seconds"]) == expected


def test_a_workload_may_be_for_one_optimizer_alone(timed):
    chosen, everyones = targets.load(["torch.optim:SGD", "torch.optim:AdamW"], {}), shared().workload
    workloads = [everyones, dataclasses.replace(everyones, name="large", only="AdamW")]
    rows = timings.measure(chosen, workloads, device="cpu", effort=harness.BRIEF)["timings"]
    found = {(row["workload"], row["optimizer"]) for row in rows}
    assert found == {("test", "SGD"), ("test", "AdamW"), ("large", "AdamW")}


def test_the_cold_start_compiles_although_the_kernel_is_cached(entries, race, monkeypatch):
    race(entries["SGD"])
    compiled, original, before = [], native._compile, dict(os.environ)
    monkeypatch.setattr(native, "_compile", lambda source: compiled.append(source) or original(source))
    assert timings.cold_start(entries["SGD"], "cpu") > 0
    assert any("momentum_buffer" in source for source in compiled)
    assert dict(os.environ) == before


@pytest.mark.parametrize(("effort", "passes"), [(harness.BRIEF, 1), (harness.CAREFUL, 4)])
def test_optimizers_share_memory_and_a_brief_run_chooses_its_bare_pass_once(
    entries, race, timed, effort, passes
):
    tensors = shared()
    for name, columns in (("Rprop", 2), ("SGD", 1), ("Adam", 2)):
        rows = race(entries[name], tensors=tensors, effort=effort).values()
        moved = (3 + 2 * columns) * 4 * sum(SIZES)
        assert {(row.verdict, row.limit_bytes_per_second) for row in rows} == {("pass", moved / 0.5)}
    assert [sum("bare pass" in name for name in names) for names in timed] == [4, 4, passes]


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
def test_a_wrong_contender_gets_no_time_and_is_nobodys_peer(entries, race, fault):
    class Peer(torch.optim.SGD):
        def step(self):
            step = torch.optim.SGD.step
            return step(self) if self.defaults["foreach"] or self.defaults["fused"] else fault(self, step)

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
    assert results["truestep loop"].speedup == results["torch foreach"].seconds == 4


def test_a_wrong_rule_of_our_own_gets_no_time(entries, race, monkeypatch):
    monkeypatch.setattr(optim.Adagrad, "_rule", lambda p, g, state, h: {"sum": g * g, "param": p - h.lr * g})
    timed = [name for name, result in race(entries["Adagrad"]).items() if result.seconds]
    assert timed == ["torch loop", "torch foreach", "torch fused"]


@pytest.mark.parametrize("option", ["lr", "weight_decay"], ids=["asked for", "left at its default"])
def test_a_contender_that_changes_an_option_gets_no_time(entries, race, monkeypatch, option):
    original = optim.SGD.add_param_group
    monkeypatch.setattr(
        optim.SGD, "add_param_group", lambda self, group: original(self, group | {option: 0.2})
    )
    verdicts = [row.verdict for row in race(entries["SGD"]).values()]
    assert verdicts == ["fault"] * 3 + ["pass"] * 3


def test_a_step_too_small_to_see_gets_no_time(entries, race):
    results = race(entries["SGD"], fixed={"lr": 1e-30})
    assert {(result.verdict, result.seconds) for result in results.values()} == {("untested", None)}


@pytest.mark.skipif(
    not torch.__version__.startswith("2.13.") or "AVX" not in torch.backends.cpu.get_cpu_capability(),
    reason="the fault was recorded with torch 2.13 on x86",
)
def test_torchs_fused_sgd_gets_no_time_in_bfloat16(entries, race):
    results = race(entries["SGD"], "bfloat16")
    assert [name for name, result in results.items() if result.seconds is None] == ["torch fused"]
