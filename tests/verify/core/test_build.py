"""A reproducer's source and the builder in this process make the same optimizer."""

import importlib.util
import sys

import pytest
import torch

from truestep.verify.core.build import Builder
from truestep.verify.core.build_helpers import HELPERS
from truestep.verify.core.targets import Target

SOURCE = """
import torch

class Plain(torch.optim.SGD):
    def __init__(self, params, total_steps: int, lr=0.5, foreach=False):
        super().__init__(params, lr, foreach=foreach)
        self.made = total_steps

class OfModel(torch.optim.SGD):
    def __init__(self, model, base_optimizer, lr=0.5):
        super().__init__(model.parameters(), lr)
        self.made = base_optimizer

class Wrapper:
    def __init__(self, optimizer):
        self.param_groups, self.made = optimizer.param_groups, optimizer.defaults["momentum"]

class ScheduleFree(torch.optim.SGD):
    def train(self):
        self.made = "training"

class Scheduled(torch.optim.SGD):
    def __init__(self, params, schedule, total_steps: int, lr=0.5):
        super().__init__(params, lr)
        self.made = schedule, total_steps

def function(params, lr=0.5):
    return ScheduleFree(params, lr)

def factory(cls, params, **options):
    return cls(params, "cosine", 7, **options)
"""


@pytest.fixture
def load(tmp_path):
    (path := tmp_path / "mine.py").write_text(SOURCE)
    return lambda name, factory=None, **fixed: Builder.load(
        Target(str(path), name), fixed, factory and Target(str(path), factory)
    )


@pytest.mark.parametrize(
    ("name", "factory", "made"),
    [
        ("Plain", None, 1000),
        ("OfModel", None, torch.optim.SGD),
        ("Wrapper", None, 0.5),
        ("ScheduleFree", None, "training"),
        ("function", None, "training"),
        ("Scheduled", "factory", ("cosine", 7)),
    ],
)
def test_the_source_and_the_builder_agree(load, name, factory, made):
    builder, params = load(name, factory), [torch.nn.Parameter(torch.ones(2))]
    assert builder.obstacle("--set") is None
    names = {"sys": sys, "importlib": importlib, "torch": torch, "params": params}
    exec(f"{builder.recipe.imports}\n{builder.recipe.construct('params', builder.signature.given)}", names)
    for optimizer in (names["optimizer"], next(iter(builder.backends().values()))(params)):
        assert optimizer.made == made
        assert optimizer.param_groups[0]["params"][0] is params[0]


def test_each_back_end_gets_its_flag_and_values_that_have_no_literal(load):
    value = object()
    built = {
        name: build([torch.ones(2)]) for name, build in load("Plain", total_steps=value).backends().items()
    }
    assert {name: x.defaults["foreach"] for name, x in built.items()} == {"loop": False, "foreach": True}
    assert built["foreach"].made is value


def test_an_obstacle_names_the_argument(load):
    assert load("Scheduled").obstacle("--set") == "its constructor needs schedule. Use --set"
    assert "no argument 'beta'" in load("Plain", beta=1).obstacle("--set")


@pytest.mark.parametrize(
    "groups", ["params[:2]", '[{"params": params[:1]}, {"params": params[1:2], "rank": 5}]']
)
def test_a_group_key_reaches_every_group_and_not_the_constructor(load, groups):
    recipe, options = load("Plain").recipe, {"total_steps": 1, "group.rank": 2}
    names = {"sys": sys, "importlib": importlib, "params": [torch.ones(2) for _ in range(3)]}
    lines = [recipe.construct(groups, options), recipe.add_group("params[2:]", options)]
    exec("\n".join([*HELPERS.values(), recipe.imports, *lines]), names)
    assert [x["rank"] for x in names["optimizer"].param_groups] == ([2, 5, 2] if "{" in groups else [2, 2])
