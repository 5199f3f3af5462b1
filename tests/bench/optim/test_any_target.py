"""`truestep bench` on other people's optimizers and models."""

import functools
import json
import struct
import textwrap

import pytest
import torch

from truestep import cli
from truestep.bench.measure import harness
from truestep.bench.optim import shapes
from truestep.verify.core.errors import CannotRun

OPTIMIZERS = """
    import torch

    class Signs(torch.optim.Optimizer):
        def __init__(self, params, lr=1e-3, foreach=False, fused=False):
            super().__init__(params, dict(lr=lr, foreach=foreach, fused=fused))

        @torch.no_grad()
        def step(self):
            for group in self.param_groups:
                for p in group["params"]:
                    mean = self.state[p].setdefault("mean", torch.zeros_like(p)).lerp_(p.grad, 0.5)
                    p.sub_((self.fused if group["fused"] else torch.sign)(mean), alpha=group["lr"])

        def fused(self, mean):
            return mean / mean.abs().clamp(min=1e-30)

    class Tail(Signs):
        def fused(self, mean):
            signs = mean.sign()
            signs.view(-1)[-1] = 0
            return signs

    class OnePercent(Signs):
        def fused(self, mean):
            return 1.01 * mean.sign()

    class GpuOnly(Signs):
        def fused(self, mean):
            raise RuntimeError("needs CUDA")

    class Raises(Signs):
        def fused(self, mean):
            raise RuntimeError("no such thing")

    class Clears(Signs):
        def step(self):
            super().step()
            if self.defaults["fused"]:
                self.zero_grad()

    class Scratch(Signs):
        def step(self):
            super().step()
            for p in self.param_groups[0]["params"] if self.defaults["fused"] else ():
                p.grad.mul_(-3)

    class Keyed(Signs):
        def step(self):
            assert all(group["ready"] for group in self.param_groups)
            super().step()

    def ready(cls, params, **options):
        return cls([{"params": params, "ready": True}], **options)

    def model():
        return torch.nn.Sequential(torch.nn.Linear(40, 30), torch.nn.Linear(30, 7))

    def matrices():
        return [(24, 40), (24, 40), torch.empty(9, 5, device="meta")]

    def nonsense():
        return 3

    def huge():
        return [(10**7, 10**7)]
"""


@pytest.fixture
def bench(tmp_path, monkeypatch, capsys):
    (tmp_path / "mine.py").write_text(textwrap.dedent(OPTIMIZERS))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(harness, "CAREFUL", harness.Effort(0, 1))

    def run(*arguments, workload="mine.py:model"):
        status = cli.main(["bench", *arguments, "--workload", workload, "--threads", "1"])
        printed, file = capsys.readouterr(), tmp_path / "truestep-out/bench.json"
        rows = json.loads(file.read_text())["timings"] if status != 2 else []
        return status, {f"{x['library']} {x['backend']}": x for x in rows}, printed.out + printed.err

    return run


@pytest.mark.parametrize(
    ("name", "dtype", "status", "verdict"),
    [
        ("Signs", "float32", 0, "pass"),
        ("Signs", "bfloat16", 0, "pass"),
        ("Scratch", "float32", 0, "pass"),
        ("Tail", "float32", 1, "fault"),
        ("OnePercent", "float32", 1, "fault"),
        ("GpuOnly", "float32", 0, "untested"),
        ("Raises", "float32", 3, "untested"),
        ("Clears", "float32", 3, "untested"),
    ],
)
def test_a_back_end_gets_a_time_only_if_it_agrees_with_the_simplest(bench, name, dtype, status, verdict):
    found, rows, printed = bench(f"mine.py:{name}", "--dtype", dtype)
    assert (found, [x["verdict"] for x in rows.values()]) == (status, ["pass", "pass", verdict])
    assert (rows["mine.py fused"]["seconds"] is None) == (verdict != "pass")
    best = min((name for name in rows if rows[name]["seconds"]), key=lambda name: rows[name]["seconds"])
    assert f"the fastest correct back end is {best} at" in printed.splitlines()[-2]


def test_a_step_that_moves_nothing_is_no_pass(bench):
    status, rows, printed = bench("mine.py:Signs", "--set", "lr=0")
    assert (status, {x["verdict"] for x in rows.values()}) == (3, {"untested"})
    assert "no back end was shown to be correct" in printed


@pytest.mark.parametrize("compiler", ["eager", pytest.param("inductor", marks=pytest.mark.deep)])
def test_a_class_of_torchs_meets_the_oracle_and_the_compiler(bench, monkeypatch, compiler):
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend=compiler))
    status, rows, _ = bench("torch.optim:RMSprop", "--compile", "--set", "centered=True")
    assert status == 0
    assert [name for name in rows if rows[name]["counts"]] == [
        "torch loop",
        "torch foreach",
        "torch compiled",
    ]
    assert rows["torch loop"]["checked_against"] == "the oracle"
    assert all(row["seconds"] for row in rows.values())


@pytest.mark.parametrize("name", ["Adafactor", "Muon"])
def test_a_built_in_class_without_an_oracle_is_compared_with_torchs(bench, name):
    status, rows, _ = bench(f"truestep.impl.optim:{name}", workload="mine.py:matrices")
    assert (status, list(rows)[:2]) == (0, ["truestep loop", "truestep foreach"])
    assert all(row["speedup"] for row in rows.values())


@pytest.mark.parametrize(
    ("arguments", "workload", "message"),
    [
        (["mine.py:Sign"], "many-small", "Did you mean Signs"),
        (["mine.py:Signs", "--set", "beta=1"], "many-small", "no argument 'beta'"),
        (["torch.optim:Adam", "--set", "lr=-1"], "many-small", "Invalid learning rate"),
        (["mine.py:Signs"], "mine.py:nonsense", "must return a Module"),
        (["mine.py:Signs"], "mine.py:Signs", r"Calling mine.py:Signs() failed: TypeError"),
        (["mine.py:Signs"], "mine.py:huge", "needs at least 1,490,116 GiB"),
        (["mine.py:Signs"], "none.safetensors", "There is no file"),
    ],
)
def test_a_bad_request_names_its_cause(bench, arguments, workload, message):
    status, _, printed = bench(*arguments, workload=workload)
    assert status == 2
    assert message in printed


def test_shapes_come_from_a_safetensors_header(tmp_path):
    from safetensors.torch import save_file

    tensors = {
        "a": torch.ones(3, 2).bfloat16(),
        "b": torch.ones(()),
        "ids": torch.arange(4),
        "none": torch.ones(0),
    }
    save_file(tensors, path := tmp_path / "my model.safetensors")
    assert sorted(shapes.read(str(path))) == [(), (3, 2)]
    whole = path.read_bytes()
    for broken in (b"", whole[:5], whole[:40], whole[:-1], struct.pack("<Q", 2**60) + whole[8:], b"x" * 99):
        path.write_bytes(broken)
        with pytest.raises(CannotRun, match="is not a whole safetensors file"):
            shapes.read(str(path))


@pytest.mark.parametrize("help_given", [("--factory", "mine.py:ready"), ("--set", "group.ready=True")])
def test_a_factory_or_a_group_key_builds_it(bench, help_given):
    assert bench("mine.py:Keyed")[0] == 3
    status, rows, _ = bench("mine.py:Keyed", *help_given)
    assert (status, len(rows)) == (0, 3)
