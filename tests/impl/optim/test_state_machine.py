"""Does to one of these optimizers and to torch's whatever trainers do between steps, and compares them."""

import inspect
import io
import re

import pytest
import torch
from hypothesis import HealthCheck, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, rule, run_state_machine_as_test
from trainer_actions import ACTIONS, NUMBERS, new_param, params_of, tensors_of

from truestep.impl import optim
from truestep.verify.optim.registry import ENTRIES

OPTIONS = {entry.name: entry.variants[0] for entry in ENTRIES if entry.peer} | {
    "Adafactor": {"lr": 0.07, "weight_decay": 0.09},
    "Muon": {"lr": 0.07},
    "SparseAdam": {"lr": 0.07, "eps": 1e-3},
}
FLAGS = [{}, {"foreach": True}, {"fused": True}, {"capturable": True}, {"fused": True, "capturable": True}]
TORCHS_LOOP = {"foreach": False, "fused": False, "capturable": False}
NUMBER = st.integers(0, 119)


def contents(optimizer):
    return [{"param": x.detach(), **optimizer.state.get(x, {})} for x in params_of(optimizer)]


class Trainer(RuleBasedStateMachine):
    """Every rule ends in steps, since it takes two to make a plan that could then go stale."""

    def __init__(self, name):
        super().__init__()
        self.name = name
        self.held = []
        """Pairs of tensors that were once in the two states, as a trainer might keep them."""

    @initialize(data=st.data(), steps=st.sampled_from([2, 0]))
    def build(self, data, steps):
        takes = inspect.signature(getattr(optim, self.name)).parameters.keys()
        self.flags = data.draw(st.sampled_from([x for x in FLAGS if x.keys() <= takes]))
        self.both = [
            getattr(module, self.name)(
                [new_param(size, size) for size in (2, 2, 5)], **OPTIONS[self.name], **x
            )
            for module, x in ((optim, self.flags), (torch.optim, {}))
        ]
        self.scalers = [torch.amp.GradScaler("cpu", init_scale=8) for _ in self.both]
        self.steps_taken = 0
        self.train(steps)

    @rule(actions=st.lists(st.tuples(st.sampled_from(ACTIONS), NUMBER, NUMBER), min_size=1, max_size=3))
    def act(self, actions):
        for action, which, n in actions:
            for i, optimizer in enumerate(self.both):
                params = params_of(optimizer)
                with torch.no_grad():
                    self.both[i] = action(optimizer, params[which % len(params)], n) or optimizer
        self.train(2)

    @rule(idle=st.sets(st.integers(0, 3)), scaling=st.sampled_from([None, "finite", "overflow"]))
    def step_otherwise(self, idle, scaling):
        self.train(1, idle, scaling)

    @rule(swap=st.booleans())
    def save_and_resume(self, swap):
        files = [io.BytesIO(), io.BytesIO()]
        for optimizer, file in zip(self.both, files, strict=True):
            torch.save(optimizer.state_dict(), file)
        self.train(1)  # As a search for the learning rate does, before it goes back.
        for optimizer, file in zip(self.both, files[:: -1 if swap else 1], strict=True):
            optimizer.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
        ours, theirs = self.both
        for group in theirs.param_groups:
            group.update(TORCHS_LOOP)
        for own, twin in zip(params_of(ours), params_of(theirs), strict=True):
            for key, tensor in tensors_of(ours, own).items():
                if key not in NUMBERS and own.grad_dtype != own.dtype:  # torch rounds these when it loads.
                    theirs.state[twin][key] = theirs.state[twin][key].to(tensor.dtype)
        self.compare()
        self.train(2)

    def train(self, steps, idle=(), scaling=None):
        for _ in range(steps):
            self.steps_taken += 1
            ours, theirs = self.both
            if all(i in idle for i in range(len(params_of(ours)))):
                scaling = None  # A scaler needs a gradient.
            try:
                self.step(theirs, self.scalers[1], idle, scaling)
            except RuntimeError as error:
                if not re.search("dtype|scalar type", str(error)):
                    raise
                self.start_afresh()
                continue
            self.step(ours, self.scalers[0], idle, scaling)
            self.compare()

    def step(self, optimizer, scaler, idle, scaling):
        generator = torch.Generator().manual_seed(self.steps_taken)
        for i, param in enumerate(params_of(optimizer)):
            grad = torch.randn(param.shape, generator=generator).to(param.grad_dtype)
            if scaling:
                grad = scaler.scale(grad) * (torch.inf if scaling == "overflow" else 1)
            param.grad = None if i in idle else grad.relu().to_sparse() if self.name == "SparseAdam" else grad
        if scaling:
            scaler.step(optimizer)
            scaler.update()
        else:
            optimizer.step()

    def start_afresh(self):
        """torch cannot step this, such as Adam with two dtypes, so it has no result to compare with."""
        self.held = []
        self.scalers = [torch.amp.GradScaler("cpu", init_scale=8) for _ in self.both]
        for optimizer in self.both:
            optimizer.state.clear()
            for param in params_of(optimizer):
                param.grad = None
                param.grad_dtype = param.dtype
                param.detach().fill_(1)

    def compare(self):
        """Then torch's takes over the values, so that differences in rounding do not add up."""
        pairs, numbers = [], []
        for own, twin in zip(*map(contents, self.both), strict=True):
            assert own.keys() == twin.keys()
            for key, x in own.items():
                assert type(x) is type(twin[key])
                if key in NUMBERS:
                    numbers.append((torch.as_tensor(x), torch.as_tensor(twin[key])))
                else:
                    assert (x.dtype, x.shape) == (twin[key].dtype, twin[key].shape), key
                    pairs.append((x, twin[key]))
        self.held = self.held[-12:] + numbers
        ours, theirs = (
            torch.cat([x.double().ravel() for x in side]) for side in zip(*pairs, *self.held, strict=True)
        )
        bound = (
            64 * torch.finfo(torch.float32).eps * (1 + theirs.abs())
        )  # A step has some dozens of roundings.
        if self.name == "Muon":  # Its update is worked out in bfloat16.
            bound += OPTIONS["Muon"]["lr"] * 16 * torch.finfo(torch.bfloat16).eps
        assert ((ours - theirs).abs() <= bound).all()
        for own, twin in pairs:
            twin.copy_(own)


@pytest.mark.parametrize("examples", [3, pytest.param(150, marks=pytest.mark.deep)])
@pytest.mark.parametrize("name", OPTIONS)
def test_whatever_a_trainer_does_gives_torchs_result(name, examples):
    if name == "Adagrad" and torch.__version__ < "2.13":
        pytest.skip("this torch's own Adagrad makes its state only when it is built")
    chosen = settings(
        max_examples=examples, stateful_step_count=12, deadline=None, suppress_health_check=list(HealthCheck)
    )
    machine = seed(list(OPTIONS).index(name))(lambda: Trainer(name))
    run_state_machine_as_test(machine, settings=settings(chosen, database=None))
