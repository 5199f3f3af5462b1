"""Subjects are built with little help, and one that cannot step through its own mistake is at fault."""

import pytest
import torch

from truestep.verify.blackbox import setup
from truestep.verify.blackbox.execution import Completed
from truestep.verify.core.request import Request
from truestep.verify.core.targets import Target

pytestmark = pytest.mark.filterwarnings("ignore:Using backward")

DESCENT = """
class Descent(torch.optim.Optimizer):
    def __init__(self, {first}, lr=0.1{more}):
        {before}
        super().__init__(params, dict(lr=lr))

    @torch.no_grad()
    def step(self, closure=None):
        for group in self.param_groups:
            for p in group["params"]:
                if p.grad is not None:
                    {update}
"""
SOUND = 'p.sub_(group["lr"] * p.grad)'
FACTORIES = """
def passthrough(cls, params, **options):
    return cls(params, **options)

def keyed(cls, params, **options):
    return cls([{"params": params, "scale": 2}], **options)

def by_shape(cls, params, **options):
    matrices, others = [p for p in params if p.dim() == 2], [p for p in params if p.dim() != 2]
    return cls([{"params": others, "lr": 0.3}, {"params": matrices, "scale": 2}], **options)

def afterwards(cls, params, **options):
    optimizer = cls(params, **options)
    for group in optimizer.param_groups:
        group["scale"] = 2
    return optimizer
"""


def descent(update=SOUND, first="params", more="", before=""):
    return DESCENT.format(update=update, first=first, more=more, before=before)


def faults(subject):
    return [finding for finding in subject.findings if finding.kind == "fault"]


@pytest.fixture
def opened(write, monkeypatch):
    monkeypatch.setattr(setup, "_DELAYS", (0, 3))  # Longer waits would only repeat these.
    return lambda code, name="Descent", **request: setup.open_runner(
        Target(write(code), name), Request(**request), lambda attempt: None
    )


@pytest.mark.parametrize(
    ("code", "takes"),
    [
        (descent(first="named_parameters", before="params = [p for _, p in named_parameters]"), "named"),
        (descent(first="things", before="params = [p for n, p in things if n.endswith('weight')]"), "named"),
        (descent(first="things", before="params = things.parameters()"), "model"),
        (descent(first="model", before="params = [x.weight for x in model.children()]"), "layers"),
        (descent(before="params = [dict(x, tag=0) for x in params]"), "groups"),
    ],
)
def test_the_first_argument_is_found(code, takes, opened):
    assert opened(code)[0].signature.takes == takes


def test_a_required_switch_is_given_and_its_other_value_tried(opened):
    code = descent(
        'p.sub_(0.1 * (p.grad.mT.mT if group["use_muon"] else p.grad))',
        before='assert all("use_muon" in group for group in params)',
    )
    runner, base = opened(code)
    assert runner.signature.given["group.use_muon"] is True
    assert runner.signature.options["group.use_muon"].values == (False,)
    assert all(len(shape) == 2 for shape in base.shapes)


def test_a_required_string_has_the_values_that_the_source_compares_it_with(opened):
    update = 'assert "rule" in group; p.sub_(p.grad.sign() if group["rule"] in ("lion", "sign") else p.grad)'
    signature = opened(descent(update))[0].signature
    assert (signature.given["group.rule"], signature.options["group.rule"].values) == ("lion", ("sign",))


def test_a_default_that_it_refuses_is_replaced(opened):
    code = descent(more=", momentum=0", before="if not momentum: raise NotImplementedError('Needs momentum')")
    assert opened(code)[0].signature.given["momentum"] == 0.7


def test_a_base_optimizer_may_be_an_instance_and_the_step_may_have_two_phases(opened):
    runner, base = opened("""
class Descent:
    def __init__(self, params, base_optimizer):
        self.base, self.param_groups = base_optimizer, base_optimizer.param_groups
    def first_step(self):
        self.base.zero_grad()
    def second_step(self):
        self.base.step()
""")
    ran = runner.run(base, runner.plain(base, groups='[{"params": [p]} for p in params]'))
    assert isinstance(ran, Completed)
    assert len(ran.optimizer.param_groups) == 2


def test_a_wrapped_optimizer_gets_groups_and_a_learning_rate(examine, write):
    code = """
class Wrapper(torch.optim.SGD):
    def __init__(self, optimizer):
        super().__init__({groups}, **optimizer.defaults)
"""
    sound = write(code.format(groups="optimizer.param_groups"))
    assert examine(f"{sound}:Wrapper", "groups").verdict_on("groups") == ("pass", None)
    merging = write(
        code.format(groups='[p for x in optimizer.param_groups for p in x["params"]]'), "other.py"
    )
    assert "groups/group-option+lr" in [x.id for x in faults(examine(f"{merging}:Wrapper", "groups"))]


@pytest.mark.parametrize("factory", ["passthrough", "keyed", "by_shape", "afterwards"])
def test_a_factory_loses_no_fault_of_groups_and_makes_none(factory, examine, write, status_of):
    update = 'p.sub_({}["lr"] * group.get("scale", 1) * p.grad)'
    path = write(descent(update.format("self.defaults")) + FACTORIES)
    found = faults(examine(f"{path}:Descent", "groups", factory=Target(path, factory)))
    assert status_of(found[0].script) == 1
    write(descent(update.format("group")) + FACTORIES)
    assert status_of(found[0].script) == 0
    subject = examine(f"{path}:Descent", "groups", factory=Target(path, factory))
    assert subject.verdict_on("groups") == ("pass", None)


@pytest.mark.parametrize(
    ("code", "name", "said"),
    [
        (descent("p.sub_(p.grad[1:])"), "runs", "The step raises RuntimeError"),
        (descent('p.sub_(group["eps"] * p.grad)', more=", eps=0.1"), "runs", "KeyError: 'eps'"),
        (descent('p.sub_(group["rate"] * p.grad)'), "runs", "KeyError: 'rate'"),
        (descent("p.sub_(self.rate * p.grad)"), "runs", "no attribute 'rate'"),
        (descent(more=", betas=None", before="betas[0]"), "runs", "The constructor raises TypeError"),
        (
            descent() + "        if closure: loss = closure()\n        return loss",
            "runs",
            "UnboundLocalError",
        ),
        (descent("p = p - p.grad"), "runs", "never changes a parameter"),
        (descent("p.sub_(p.grad.sqrt())"), "finite", "NaN or infinite at once"),
    ],
)
def test_a_mistake_that_stops_every_step_is_a_fault(code, name, said, opened, write, status_of):
    with pytest.raises(setup.Untestable) as raised:
        opened(code)
    found = raised.value.finding
    assert (found.kind, found.id) == ("fault", name)
    assert said in found.summary
    assert status_of(found.script) == 1
    write(descent(more=", eps=0.1"))
    assert status_of(found.script) == 0


@pytest.mark.parametrize(
    "code",
    [
        descent("raise RuntimeError('only for quantised layers')"),
        descent("import a_package_that_is_missing"),
        descent("torch.distributed.all_reduce(p.grad)"),
        descent(
            "p.grad.view(self.blocks, -1)", first="params, num_blocks", before="self.blocks = num_blocks"
        ),
        descent("p.sub_(self.curvature * p.grad)") + "    def estimate(self):\n        self.curvature = 1\n",
        descent("p.sub_(0.1 * p.grad.permute(0, 1, 2, 3))"),
        descent("pass", more=", first_step=5000"),
    ],
)
def test_what_may_be_no_mistake_stays_untested(code, opened):
    with pytest.raises(setup.Untestable) as raised:
        opened(code)
    assert raised.value.finding.kind == "untested"


def test_options_without_a_literal_or_a_default_get_values(opened):
    more = (
        ", mode=Mode.FAST, state_dtype=torch.float32, beta1=None, bounds: tuple[float, float] | None = None"
        ", eps=(None, 0.001), verbose=False, is_paged=False"
    )
    keep = "self.seen = mode, state_dtype, beta1, bounds, eps, Mode"
    runner, base = opened(
        "import enum\nMode = enum.Enum('Mode', 'FAST EXACT')" + descent(more=more, before=keep)
    )
    values = {name: option.values[0] for name, option in runner.signature.options.items()}
    assert values.keys() == {"lr", "mode", "state_dtype", "beta1", "bounds", "eps"}
    *seen, modes = runner.run(base.but(options=values)).optimizer.seen
    assert seen == [modes.EXACT, torch.bfloat16, 0.8, (0.5, 0.75), (None, 0.032)]
