from typing import Literal

import pytest
import torch

from truestep.verify.core import request, signature
from truestep.verify.core.errors import CannotRun
from truestep.verify.core.literals import literal
from truestep.verify.core.targets import Target, expand


class Many(torch.optim.Optimizer):
    def __init__(
        self,
        params,
        num_steps: int,
        lr=1e-3,
        betas=(0.9, 0.999),
        momentum=0,
        clip: float | None = None,
        mode: Literal["a", "b"] = "a",
        name="free text",
        foreach=None,
        use_triton=False,
        backend: Literal["eager", "graph"] = "eager",
    ): ...


class Child(Many):
    def __init__(self, params, extra=False, **kwargs): ...


def test_paths_options_and_required_arguments():
    found = signature.read(Many, {})
    assert found.paths == {
        "loop": {"foreach": False},
        "foreach": {"foreach": True},
        "use_triton": {"foreach": False, "use_triton": True},
        "graph": {"foreach": False, "backend": "graph"},
    }
    assert found.given == {"num_steps": 1000, "lr": 0.1}
    values = {name: option.values[0] for name, option in found.options.items()}
    assert values == {
        "num_steps": 3,
        "lr": 0.05,
        "betas": (0.72, 0.511),
        "momentum": 0.7,
        "clip": 0.5,
        "mode": "b",
    }
    assert [name for name, option in found.options.items() if not option.certain] == ["num_steps", "clip"]


def test_keywords_that_are_passed_on_lead_to_the_parent():
    assert {"extra", "momentum"} <= signature.read(Child, {}).options.keys()
    assert "momentum" not in signature.read(Child, {"momentum": 0.5}).options


def test_set_values():
    texts = [
        "a=1e-3",
        "b = true",
        "c=(0.9, 0.99)",
        "d=cosine",
        "e=torch.bfloat16",
        "f=x=y",
        "g=inf",
        "h=None",
    ]
    fixed = request.make(fixed=request.assignments(texts)).fixed
    written = ["0.001", "True", "(0.9, 0.99)", "'cosine'", "torch.bfloat16", "'x=y'", "float('inf')", "None"]
    assert list(map(literal, fixed.values())) == written


def test_a_value_that_no_reproducer_could_spell_is_refused():
    with pytest.raises(CannotRun, match="Pass it from a factory"):
        request.make(fixed={"schedule": print})


def test_a_module_gives_its_own_optimizers_once(write):
    code = "from torch.optim import SGD\nclass B(SGD): ...\nclass A(SGD): ...\nAlias = B\nclass _C(A): ..."
    assert [x.name for x in expand(Target(write(code, "my opt's-1.py")))] == ["A", "B"]


def test_a_package_that_exports_nothing_is_searched(tmp_path, monkeypatch):
    (folder := tmp_path / "searched").mkdir()
    (folder / "__init__.py").touch()
    (folder / "base.py").write_text("import torch\nclass Base(torch.optim.SGD): ...")
    (folder / "lion.py").write_text("from .base import Base\nclass Lion(Base): ...")
    (folder / "needy.py").write_text("import not_installed")
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    assert list(map(str, expand(Target("searched")))) == [
        "searched.base:Base",
        "searched.lion:Lion",
        "searched.needy",
    ]
    assert expand(Target.parse("searched/lion.py:Lion")) == [Target("searched/lion.py", "Lion")]


@pytest.mark.parametrize(
    ("target", "code", "message"),
    [
        ("torch.optim:Adamw", "", "has no class 'Adamw'. Did you mean AdamW"),
        ("torch.optm:SGD", "", "no module torch.optm. Did you mean torch.optim"),
        ("torch.optim.SGD", "", "Did you mean torch.optim:SGD"),
        ("trch", "", "Did you mean torch"),
        ("mien.py:Lion", "", "no file mien.py. Did you mean mine.py"),
        ("mine.py", "", "defines no torch.optim.Optimizer"),
        ("mine.py", "import apex_fused", r"No module named 'apex_fused' \(.*mine.py, line 2\)"),
        ("mine.py", "def (", r"SyntaxError: .*mine.py, line 2"),
        ("mine.py", "raise SystemExit(0)", "failed: SystemExit"),
    ],
)
def test_a_bad_target_is_refused_with_its_cause(target, code, message, write, tmp_path, monkeypatch):
    write(code)
    monkeypatch.chdir(tmp_path)
    with pytest.raises(CannotRun, match=message):
        expand(Target.parse(target))
