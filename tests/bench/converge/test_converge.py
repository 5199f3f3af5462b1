import json
from pathlib import Path

import pytest

import truestep
from truestep import cli
from truestep.bench.converge import curves, model
from truestep.verify.optim.registry import ENTRIES

SOURCE = '''
import torch


class Mine(torch.optim.Optimizer):
    """AdamW, rounded differently from torch's. Its foreach back end has whatever fault is asked for."""

    def __init__(
        self, params, lr=1e-3, betas=(0.9, 0.999), eps=1e-7, weight_decay=0.1, foreach=False, fault=""
    ):
        options = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        super().__init__(params, options | {"fault": fault * foreach})

    @torch.no_grad()
    def step(self):
        (group,) = self.param_groups
        fault, (first, second) = group["fault"], torch.tensor(group["betas"])
        if fault == "raises":
            raise RuntimeError("<b>no kernel</b>")
        for p in group["params"][: -1 if fault == "skips the last tensor" else None]:
            step, mean, square = self.state[p].get("all", (0, 0, 0))
            mean, square = first * mean + (1 - first) * p.grad, second * square + (1 - second) * p.grad**2
            self.state[p]["all"] = step + 1, mean, square
            step += 1 + (fault == "bias correction is a step ahead")
            root = (square / (1 - second**step)).sqrt()
            under = (root**2 + group["eps"]).sqrt() if fault == "eps under the root" else root + group["eps"]
            lr = group["lr"] * (1.005 if fault == "half a percent too far" else 1)
            p.mul_(1 - lr * group["weight_decay"] * (fault != "no decay"))
            p.sub_(lr * mean / (1 - first**step) / under)
            if fault == "late nan" and step == 15:
                p.fill_(float("nan"))


class Faint(Mine):
    def __init__(self, params, lr=1e-3, weight_decay=0.01, foreach=False):
        super().__init__(params, lr, weight_decay=weight_decay, foreach=foreach, fault="no decay")


class Renamed(Mine):
    def __init__(self, params, lr=1e-3, beta2=0.9, **options):
        super().__init__(params, lr, (0.9, beta2), **{"eps": 1e-4} | options)


class Undecayed(torch.optim.AdamW):
    def __init__(self, params, **options):
        super().__init__(params, weight_decay=0.0, **options)


class Noisy(torch.optim.SGD):
    def step(self):
        for p in self.param_groups[0]["params"]:
            p.grad += 0.1 * torch.randn_like(p)
        super().step()


def climbing(cls, params, **options):
    return cls(params, **{**options, "sign": 1})

class Alone(torch.optim.Optimizer):
    def __init__(self, params, lr=0.1, sign=-1):
        super().__init__(params, {"lr": lr * sign})

    def step(self):
        for p in self.param_groups[0]["params"]:
            p.data += self.defaults["lr"] * p.grad


class Hasty(torch.optim.AdamW):
    def step(self):
        super().step()
        super().step()
'''


@pytest.fixture
def converge(tmp_path, monkeypatch):
    """On a smaller model. Returns the status and the one target's result."""
    monkeypatch.chdir(tmp_path)
    for name, value in {"WIDTH": 32, "LAYERS": 1, "CONTEXT": 8}.items():
        monkeypatch.setattr(model, name, value)
    monkeypatch.setattr(curves, "USUAL_STEPS", 20)
    Path("mine.py").write_text(SOURCE)

    def run(*arguments):
        status = cli.main(["converge", *arguments, "--out", "."])
        (entry,) = json.loads(Path("converge.json").read_text())["convergence"]
        return status, entry

    return run


@pytest.mark.parametrize(
    "entry",
    [
        pytest.param(x, id=x.name, marks=[] if x.name in ("AdamW", "Lion") else pytest.mark.deep)
        for x in ENTRIES
    ],
)
def test_every_built_in_back_end_agrees(converge, entry):
    status, found = converge(entry.target)
    assert status == 0, found["reason"]
    assert [x["contender"] for x in found["runs"] if x["counts"]] == [
        f"truestep {path}" for path in ("loop", "foreach", "fused")
    ]
    assert found["reference"] == ("torch loop" if entry.peer else "truestep loop")
    assert all(x["held_out_losses"][-1] < x["held_out_losses"][0] for x in found["runs"])


def test_an_optimizer_that_rounds_differently_agrees_and_reaches_the_reports(converge, capsys):
    status, found = converge("mine.py:Mine", "--against", "torch.optim:AdamW")
    assert (status, [x["verdict"] for x in found["runs"]]) == (0, ["pass"] * 3)
    run = found["runs"][-1]
    assert (len(run["losses"]), max(run["gaps"]) > 0) == (20, True)
    assert list(run["seconds"]) == ["data", "forward", "backward", "optimizer", "other", "evaluate"]
    assert run["speedup"] == sum(found["runs"][0]["seconds"].values()) / sum(run["seconds"].values())
    assert "Mine foreach" in capsys.readouterr().out
    assert Path("converge.html").read_text().count('<polyline class="run') == 6
    assert list(truestep.read_results("converge.json")["verdict"]) == ["pass"]


@pytest.mark.parametrize(
    "fault",
    [
        "skips the last tensor",
        "bias correction is a step ahead",
        "eps under the root",
        "half a percent too far",
        "no decay",
        "late nan",
    ],
)
def test_a_planted_fault_diverges_and_gets_no_time(converge, fault):
    status, found = converge("mine.py:Mine", "--set", f"fault={fault!r}")
    assert (status, [x["verdict"] for x in found["runs"]]) == (1, ["pass", "fault"])
    assert found["reason"].startswith("Mine foreach diverges from Mine loop: at step")
    assert (found["runs"][1]["seconds"], found["runs"][1]["speedup"]) == (None, None)


@pytest.mark.parametrize(
    ("arguments", "status", "said"),
    [
        (["mine.py:Alone"], 3, "one back end and no reference"),
        (["mine.py:Alone", "--against", "torch.optim:SGD"], 0, ""),
        (["mine.py:Alone", "--factory", "mine.py:climbing"], 1, "worse at every learning rate"),
        (["mine.py:Alone", "--set", "sign=1"], 1, "worse at every learning rate"),
        (["mine.py:Alone", "--set", "sign=0"], 3, "falls only by 0.0%"),
        (["mine.py:Alone", "--set", "lr=1e9"], 3, "does not stay finite"),
        (["mine.py:Renamed", "--against", "torch.optim:AdamW"], 0, ""),
        (["mine.py:Undecayed"], 0, ""),
        (["mine.py:Noisy", "--set", "lr=0.1"], 3, "its own random draws"),
        (["mine.py:Hasty"], 3, "diverges from its base class, torch.optim:AdamW"),
        (["mine.py:Hasty", "--against", "torch.optim:AdamW"], 1, "diverges from torch:AdamW loop"),
        (["mine.py:Mine", "--set", "fault='raises'"], 3, "it raised RuntimeError at step 0"),
        (["torch.optim:SparseAdam"], 3, "dense gradients"),
    ],
)
def test_only_a_curve_that_was_compared_is_a_pass(converge, arguments, status, said):
    found_status, found = converge(*arguments)
    assert (found_status, said in (found["reason"] or "")) == (status, True), found["reason"]
    assert "<b>no kernel" not in Path("converge.html").read_text()


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (["--steps", "25"], "multiple of 10"),
        (["truestep.impl.static"], "is none"),
        (["--against", "torch.optim"], "needs one class"),
        (["--formats", "torch.optim:AdamW"], "which AdamW lacks"),
        (["--formats", "--set", "rounding='kahan'"], "Leave them out of --set"),
        (["--formats", "--against", "torch.optim:AdamW"], "Leave out --against"),
        (["torch.optim:Adam", "--set", "momentum=0.9"], "no argument 'momentum'"),
    ],
)
def test_a_bad_request_is_refused(arguments, said, tmp_path, capsys):
    assert cli.main(["converge", *arguments, "--out", str(tmp_path)]) == 2
    assert said in capsys.readouterr().err


def test_a_chaotic_run_is_judged_for_as_long_as_it_can_be(converge, capsys):
    status, found = converge("torch.optim:Rprop", "--steps", "100")
    judged = sum(x is not None for x in found["allowed"])
    assert (status, 10 <= judged < 100) == (0, True)
    assert f"Only {judged} steps were judged" in capsys.readouterr().out


def test_a_faint_default_decay_is_raised_so_that_its_absence_shows(converge):
    status, found = converge("mine.py:Faint")
    assert (status, found["options"]["weight_decay"]) == (1, "0.1")
    assert converge("mine.py:Faint", "--set", "weight_decay=0.0")[0] == 0
