"""What `truestep bench --situations` steps, checks and shows. Nothing here depends on a time."""

import dataclasses
import json

import pytest
import torch

import truestep
from truestep import cli
from truestep.bench.measure import harness
from truestep.bench.measure.timing import Duration
from truestep.bench.optim import situations, targets
from truestep.bench.suites import situations as suite
from truestep.bench.suites.workloads import parameters
from truestep.impl import optim

FEW = [(70,), (3, 5)] * 5
CHANGING = suite.SITUATIONS["fused-changing"].title


@pytest.fixture(autouse=True)
def timed(monkeypatch):
    """Ten small tensors in every situation. Lists each comparison's calls and restores."""
    for key, situation in suite.SITUATIONS.items():
        monkeypatch.setitem(suite.SITUATIONS, key, dataclasses.replace(situation, shapes=FEW))
    monkeypatch.setattr(situations, "HOST_ALONE", dataclasses.replace(situations.HOST_ALONE, shapes=FEW))
    found = []

    def scripted(calls, restores, **_):
        found.append((calls, restores))
        return {name: Duration(*[0.002 if name == "truestep" else 0.005] * 3, 1) for name in calls}

    monkeypatch.setattr(harness, "take_turns", scripted)
    return found


def measure(name):
    return situations.measure(targets.load([f"truestep.impl.optim:{name}"], {}), [1], "cpu", harness.CAREFUL)


def test_one_command_gives_the_table_and_its_results(tmp_path, capsys):
    assert cli.main(["bench", "--situations", "--out", str(tmp_path)]) == 0
    rows = json.loads((tmp_path / "bench.json").read_text())["part_timings"]
    assert {(row["optimizer"], row["threads"], row["verdict"]) for row in rows} == {
        ("AdamW", 1, "pass"),
        ("Adagrad", 1, "pass"),
    }
    assert len(truestep.read_results(tmp_path / "bench.json")) == 2 * (2 * len(suite.SITUATIONS) + 1)
    for shown in (capsys.readouterr().out, (tmp_path / "bench.html").read_text()):
        assert shown.count("2.50×") == 2 * len(suite.SITUATIONS)


def test_both_libraries_get_the_flag_the_dtype_and_the_groups(timed):
    measure("AdamW")
    for situation, (calls, restores) in zip(suite.SITUATIONS.values(), timed, strict=False):
        ours, theirs = (calls[name].__self__ for name in ("truestep", "torch"))
        assert (type(ours), type(theirs)) == (optim.AdamW, torch.optim.AdamW)
        for groups in (ours.param_groups, theirs.param_groups):
            flags = [flag for flag in ("foreach", "fused") if groups[0][flag]]
            assert flags == ([situation.flag] if situation.flag else [])
            assert len(groups) == (len(FEW) if situation.group_each else 1)
            assert groups[0]["params"][0].dtype == getattr(torch, situation.dtype)
        assert restores.keys() == (calls.keys() if situation.title == CHANGING else set())


def test_the_host_is_timed_on_a_step_that_counts_and_moves_nothing(timed):
    measure("AdamW")
    step = timed[-1][0]["truestep"]
    param, state = next(iter(step.__self__.state.items()))
    before, count = param.clone(), state["step"].item()
    step()
    assert param.equal(before)
    assert state["step"].item() == count + 1


def test_a_class_that_torch_does_not_fuse_is_timed_beside_its_default():
    rows = [row for row in measure("NAdam") if row["counts"]]
    assert {row["verdict"] for row in rows} == {"pass"}
    peers = {row["situation"]: row["baseline"] for row in rows}
    assert (peers["foreach, bfloat16"], peers["fused, bfloat16"]) == ("torch", "torch with no flag")


def _counts_a_missed_step(optimizer, idle):
    optimizer.state[idle]["step"] += 1


def _decays_with_no_gradient(optimizer, idle):
    idle.data.mul_(0.99999)


@pytest.mark.parametrize("fault", [_counts_a_missed_step, _decays_with_no_gradient])
def test_a_step_that_is_wrong_only_when_gradients_are_missing_gets_no_time(monkeypatch, fault):
    class Wrong(optim.AdamW):
        def step(self):
            super().step()
            for param in self.param_groups[0]["params"]:
                if param.grad is None:
                    fault(self, param)

    (target,) = targets.load(["truestep.impl.optim:AdamW"], {})
    target = dataclasses.replace(target, entry=dataclasses.replace(target.entry, cls=Wrong))
    rows = situations.measure([target], [1], "cpu", harness.CAREFUL)
    untimed = [(row["contender"], row["situation"], row["verdict"]) for row in rows if not row["seconds"]]
    assert untimed == [("truestep", CHANGING, "fault")]


def test_another_share_has_gradients_after_each_draw():
    params = parameters([(1,)] * 600)
    gradients, seen = suite.ChangingGradients(params, 0.6), set()
    for _ in range(20):
        chosen = gradients.draw().tolist()
        assert [param.grad is not None for param in params] == chosen
        seen.add(tuple(chosen))
    assert (len(seen), set(map(sum, seen))) == (20, {360})


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--dtype", "float16"], "--dtype does not apply"),
        (["truestep.impl.embedding"], "is for optimizers"),
        (["torch.optim:SGD"], "cannot time torch.optim:SGD"),
        (["--set", "fused=True"], "chooses their flags"),
    ],
)
def test_what_does_not_apply_is_refused(arguments, message, tmp_path, capsys):
    assert cli.main(["bench", "--situations", *arguments, "--out", str(tmp_path)]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("key", suite.SITUATIONS)
def test_asv_steps_one_optimizer_however_often_it_sets_up(key, monkeypatch):
    built, build = [], suite.Situation.build
    monkeypatch.setattr(suite.Situation, "build", lambda *given: built.append(build(*given)) or built[-1])
    suite._steady.cache_clear()
    benchmark = suite.Step()
    for _ in range(2):
        benchmark.setup("AdamW", key)
        benchmark.time_step("AdamW", key)
    suite._steady.cache_clear()
    (optimizer,) = built
    steps = sum(state["step"].item() for state in optimizer.state.values())
    assert steps == 10 + 3 * 10 * suite.SITUATIONS[key].share_with_gradient
