"""The tutorial as it is printed, and what else `from_rule` promises."""

import json
import math
import pickle
import re
import shlex
from pathlib import Path

import pytest
import torch

from truestep.impl import optim
from truestep.verify.core.build import Builder
from truestep.verify.core.targets import Target

TUTORIAL = (Path(__file__).parents[3] / "docs/own-rule.md").read_text()
CODE, COMMANDS = (re.search(f"```{kind}\n(.*?)```", TUTORIAL, re.DOTALL)[1] for kind in ("python", "sh"))
EXAMPLES = re.findall("```python\n(.*?)```", TUTORIAL, re.DOTALL)
FLAGS = ["foreach", "fused", "differentiable", "capturable", "triton"]


@optim.from_rule(lr=0.5, squash=False)
def Counting(param, grad, state, h):
    total = state.scalar("total", 1) + h.step
    return {"total": total, "param": param - h.lr * total * (torch.tanh(grad) if h.squash else grad)}


def test_the_tutorials_commands_name_a_class_with_every_back_end(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "belief.py").write_text(CODE)
    (target,) = {shlex.split(line)[2] for line in COMMANDS.splitlines()}
    assert set(Builder.load(Target.parse(target), {}).backends()) == {"loop", *FLAGS}


@pytest.mark.deep
def test_the_tutorials_commands(python, tmp_path):
    pytest.importorskip("triton")
    (tmp_path / "belief.py").write_text(CODE)
    for line in COMMANDS.splitlines():
        done = python("-m", *shlex.split(line), *["--quick"] * ("verify" in line))
        assert done.returncode == 0, done.stdout + done.stderr
    assert (
        "AdaBelief on many-small, float32, 1 thread: the fastest correct back end is belief.py "
        in done.stdout
    )
    (subject,) = json.loads((tmp_path / "truestep-out/verify.json").read_text())["subjects"]
    assert set(subject["paths"]) == {"loop", *FLAGS}


@pytest.mark.parametrize("flag", FLAGS)
def test_the_tutorials_rule_takes_the_papers_first_step(flag, param):
    exec(CODE, made := {})
    weight = param([1.0, 2.0], [3.0, -0.5])
    optimizer = made["AdaBelief"]([weight], 0.09, eps=0, maximize=True, **{flag: True})
    optimizer.step()
    torch.testing.assert_close(weight, torch.tensor([1.1, 1.9]))
    assert optimizer.backend().name == {
        "fused": "fused-cpu",
        "triton": "fused-triton",
        "capturable": "loop",
    }.get(flag, flag)


def test_it_pickles_with_its_scalar_state(param):
    optimizer = Counting([param(0.0)], fused=True)
    optimizer.step()
    twin = pickle.loads(pickle.dumps(optimizer))
    (weight,) = twin.param_groups[0]["params"]
    weight.grad = torch.ones(3)
    twin.step()
    assert weight.tolist() == [-0.5 * (2 + 4)] * 3


@pytest.mark.parametrize("flag", FLAGS)
def test_the_tutorials_rule_with_a_reduction(flag, param):
    exec(CODE + EXAMPLES[1], made := {})
    weights = [param([3.0, 4.0], [0.0, -2.0]), param([0.0], [1.0])]
    optimizer = made["Lars"](weights, lr=1, momentum=0.5, trust=0.1, warmup=4, **{flag: True})
    optimizer.step()
    assert [x.tolist() for x in weights] == [[3, 4 + 0.5 / 4], [-1 / 4]]
    optimizer.step()
    moved = (0.5 * 0.5 + 0.1 * math.hypot(3, 4.125)) / 2
    torch.testing.assert_close(torch.cat(weights), torch.tensor([3, 4.125 + moved, -0.25 - 0.525 / 2]))


def test_the_tutorial_has_no_example_that_is_not_run():
    assert len(EXAMPLES) == 2


@pytest.mark.parametrize(
    ("defaults", "error", "message"),
    [
        ({"lr": 0.1}, TypeError, "cannot use median"),
        ({"lr": -0.1}, ValueError, "learning rate"),
        ({"lr": "0.1"}, TypeError, "default of lr"),
        ({"fused": True}, ValueError, "option named 'fused'"),
        ({"betas": (0.9, 0.9), "beta1": 0.5}, ValueError, "beta1"),
    ],
)
def test_a_mistake_shows_where_the_rule_is_defined(defaults, error, message):
    with pytest.raises(error, match=message):
        optim.from_rule(**defaults)(lambda param, grad, state, h: {"param": param - grad / grad.median()})


def _misspelled(param, grad, state, h):
    return {"buff": (buf := state["buf"] + grad), "param": param - buf}


def _forgotten(param, grad, state, h):
    return {"param": param - (state["buf"] + grad)}


def _forgotten_scalar(param, grad, state, h):
    return {"param": param - (state.scalar("buf", 1) * 2) * grad}


def _misspelled_in_the_test(param, grad, state, h):
    buff = state["buff"] + grad if "buf" in state else grad
    return {"buff": buff, "param": param - buff}


def _misspelled_on_later_steps(param, grad, state, h):
    buff = state["buf"] + grad if "buff" in state else grad
    return {"buff": buff, "param": param - buff}


def _misspelled_under_an_option(param, grad, state, h):
    return {"buff" if h.heavy else "buf": (buf := state["buf"] + grad), "param": param - buf}


@pytest.mark.parametrize(
    "rule",
    [
        _misspelled,
        _forgotten,
        _forgotten_scalar,
        _misspelled_in_the_test,
        _misspelled_on_later_steps,
        _misspelled_under_an_option,
    ],
)
def test_state_that_would_never_change_is_refused(rule):
    with pytest.raises(TypeError, match="uses the state 'buf' but does not return it"):
        optim.from_rule(heavy=False)(rule)


def test_state_may_be_written_once_or_under_an_option_or_never_read(param):
    @optim.from_rule(learns=False)
    def Anchored(param, grad, state, h):
        gain = state.get("gain", 1)
        new = {"last": grad, "gain": gain * 2} if h.learns else {"last": grad}
        if "start" not in state:
            return {**new, "start": param, "param": param - grad}
        return {**new, "param": param - gain * grad - state["start"]}

    optimizer = Anchored([weight := param(8.0)])
    optimizer.step()
    optimizer.step()
    assert weight.tolist() == [-2] * 3


def test_a_key_that_the_user_adds_later_is_noticed(param):
    @optim.from_rule()
    def Masked(param, grad, state, h):
        if "mask" in state:
            return {"mask": state["mask"], "param": param - state["mask"] * grad}
        return {"param": param - grad}

    optimizer = Masked([weight := param(0.0)])
    for step in range(4):
        if step == 3:
            optimizer.state[weight]["mask"] = torch.tensor([0.0, 1.0, 0.0])
        optimizer.step()
    assert weight.tolist() == [-3, -4, -3]


def _rate():
    return RATE


def _imported_rate():
    import os

    return float(os.environ["RATE"])


RATE, SETTINGS = 1.0, {"rate": 1.0}


@pytest.mark.parametrize("fused", [False, pytest.param(True, marks=pytest.mark.deep)])
@pytest.mark.parametrize("source", ["global", "helper", "nested", "closure", "object", "import"])
def test_a_variable_that_has_changed_is_refused(source, fused, param, monkeypatch):
    enclosed = 1.0
    monkeypatch.setenv("RATE", "1")
    rate = {
        "global": lambda: RATE,
        "helper": lambda: _rate(),
        "nested": lambda: sum(RATE for _ in range(1)),
        "closure": lambda: enclosed,
        "object": lambda: SETTINGS["rate"],
        "import": _imported_rate,
    }[source]

    @optim.from_rule(scaled=False)
    def Descent(param, grad, state, h):
        return {"param": param - (rate() if h.scaled else 5) * grad}

    optimizer = Descent([weight := param(0.0)], scaled=True, fused=fused)
    for _ in range(3):
        optimizer.step()
    enclosed = 2.0
    monkeypatch.setitem(globals(), "RATE", 2.0)
    monkeypatch.setitem(SETTINGS, "rate", 2.0)
    monkeypatch.setenv("RATE", "2")
    with pytest.raises(optim.StepRefused, match=r"variable that has changed.*Make that value an option"):
        optimizer.step()
    assert (weight.tolist(), optimizer.state[weight]["step"]) == ([-3] * 3, 3)
    optimizer.param_groups[0]["scaled"] = False
    optimizer.step()
    assert weight.tolist() == [-8] * 3


def test_a_random_draw_is_refused(param):
    noisy = optim.from_rule()(lambda param, grad, state, h: {"param": param - torch.rand(()).item() * grad})
    with pytest.raises(optim.StepRefused, match="draws a random number"):
        noisy([weight := param()]).step()
    assert weight.tolist() == [1] * 3


def test_a_rule_that_reads_only_constants_is_not_traced_on_every_step(param, capsys):
    @optim.from_rule()
    def Descent(param, grad, state, h):
        print("traced")
        return {"param": param - _rate() * torch.sign(grad)}

    optimizer = Descent([weight := param(0.0)])
    for _ in range(3):
        capsys.readouterr()
        optimizer.step()
    assert (capsys.readouterr().out, weight.tolist()) == ("", [-3] * 3)


def test_assigning_to_the_state_says_what_to_do():
    def rule(param, grad, state, h):
        state["sum"] = state["sum"] + grad
        return {"param": param - state["sum"]}

    with pytest.raises(TypeError, match="Return the new value under that key"):
        optim.from_rule(lr=0.1)(rule)
