"""Does to an optimizer with formats and clipping whatever trainers do between steps.

torch has no such optimizer. So the reference is a twin that keeps no plan, and looks at everything afresh in
each step.
"""

import math

import pytest
import torch
from hypothesis import HealthCheck, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, rule, run_state_machine_as_test
from stored_runs import assert_same_bits, make, options_of, set_grads, snapshot, through_a_file
from trainer_actions import ACTIONS, group_of, new_param, params_of, scale_the_state, tensors_of

from truestep.impl import optim

CHOICES = {
    "state_format": [None, "float32", "bfloat16", "8bit"],
    "rounding": ["nearest", "stochastic", "kahan"],
    "max_grad_norm": [None, 0.5, math.inf],
}
NAMES = ["AdamW", "SGD", "Lamb", "Lion", "Adagrad", "StableAdamW", "CautiousAdamW", "AdEMAMix"]
NUMBER = st.integers(0, 119)


def change_a_step_option(optimizer, param, n):
    changes = [(name, value) for name, values in CHOICES.items() for value in values]
    group_of(optimizer, param).update([changes[n % len(changes)]])


def cast_the_parameter(optimizer, param, n):
    param.grad = None
    param.data = param.to((torch.bfloat16, torch.float32)[n % 2])
    param.grad_dtype = param.dtype


def replace_a_tensor_of_the_state(optimizer, param, n):
    if keys := list(tensors_of(optimizer, param)):
        state, key = optimizer.state[param], keys[n % len(keys)]
        if n % 5 == 0:
            del state[key]
        elif n % 5 == 1 and key.endswith("_codes"):
            state[key.removesuffix("_codes")] = torch.ones_like(param)
        else:
            state[key] = torch.zeros_like(state[key])


OWN_ACTIONS = [change_a_step_option, cast_the_parameter, replace_a_tensor_of_the_state]
ACTION = st.sampled_from(OWN_ACTIONS) | st.sampled_from([x for x in ACTIONS if x is not scale_the_state])


class Trainer(RuleBasedStateMachine):
    def __init__(self, name, flags):
        super().__init__()
        self.name, self.flags = name, flags

    @initialize(options=st.fixed_dictionaries({name: st.sampled_from(x) for name, x in CHOICES.items()}))
    def build(self, options):
        def params():
            return [
                new_param(2, 0).detach().bfloat16(),
                new_param(30, 1).detach().bfloat16(),
                new_param(5, 2),
            ]

        self.both = [make(self.name, params(), **options, **self.flags) for _ in range(2)]
        self.steps_taken = 0
        self.train(2)

    @rule(actions=st.lists(st.tuples(ACTION, NUMBER, NUMBER), min_size=1, max_size=3))
    def act(self, actions):
        for action, which, n in actions:
            for i, optimizer in enumerate(self.both):
                params = params_of(optimizer)
                with torch.no_grad():
                    self.both[i] = action(optimizer, params[which % len(params)], n) or optimizer
        self.train(3)  # The third is the first to take the quickest path.

    @rule(idle=st.sets(st.integers(0, 3)), overflows=st.booleans())
    def step_otherwise(self, idle, overflows):
        self.train(1, idle, overflows)

    @rule()
    def save_and_go_back(self):
        self.train(1)
        checkpoints = [through_a_file(x.state_dict()) for x in self.both]
        self.train(1)
        for optimizer, checkpoint in zip(self.both, checkpoints, strict=True):
            optimizer.load_state_dict(checkpoint)
        self.train(2)

    def train(self, steps, idle=(), overflows=False):
        for _ in range(steps):
            self.steps_taken += 1
            self.both[1]._plans.clear()
            own, twin = (self.step(x, idle, overflows) for x in self.both)
            assert own == twin
            assert_same_bits(*map(snapshot, self.both))

    def step(self, optimizer, idle, overflows):
        """Gives the norm, or why the step was refused."""
        set_grads(params := params_of(optimizer), self.steps_taken)
        for i in idle:
            params[i % len(params)].grad = None
        stepped = [x for x in params if x.grad is not None]
        clips = any(group.get("max_grad_norm") for group in optimizer.param_groups)
        if skipped := overflows and clips and stepped:
            stepped[-1].grad[0] = math.inf
        before, options = snapshot(optimizer), repr(options_of(optimizer))
        try:
            optimizer.step()
        except optim.StepRefused as refusal:
            assert_same_bits(snapshot(optimizer), before)
            assert repr(options_of(optimizer)) == options
            optimizer.state.clear()
            return str(refusal)
        if skipped:
            assert_same_bits(snapshot(optimizer), before)
        else:
            for param in stepped:
                self.check_format(group_of(optimizer, param), param, optimizer.state.get(param, {}))
        return clips and optimizer.grad_norm.item()

    def check_format(self, group, param, state):
        compensates = group.get("rounding") == "kahan" and param.dtype == torch.bfloat16
        assert ("param_compensation" in state) == compensates
        if (state_format := group.get("state_format")) and group.get("momentum", True):
            key = {"SGD": "momentum_buffer", "Adagrad": "sum"}.get(self.name, "exp_avg")
            assert (key in state, f"{key}_codes" in state) == (state_format != "8bit", state_format == "8bit")
            assert state_format == "8bit" or state[key].dtype == getattr(torch, state_format)
            assert group["storage_version"] == 1


def cases():
    yield from ((name, {}, 2) for name in NAMES[:3])
    for name in NAMES:
        yield pytest.param(name, {}, 25, marks=pytest.mark.deep)
    yield pytest.param("Lamb", {"capturable": True}, 25, marks=pytest.mark.deep)
    for name in NAMES[:3]:  # Each new mix of options and dtypes needs a kernel.
        yield pytest.param(name, {"fused": True}, 8, marks=pytest.mark.deep)


@pytest.mark.parametrize(("name", "flags", "examples"), list(cases()), ids=str)
def test_whatever_a_trainer_does_a_kept_plan_steps_as_a_new_one(name, flags, examples):
    chosen = settings(
        max_examples=examples, stateful_step_count=8, deadline=None, suppress_health_check=list(HealthCheck)
    )
    machine = seed(NAMES.index(name))(lambda: Trainer(name, flags))
    run_state_machine_as_test(machine, settings=settings(chosen, database=None))
