"""Programs that were written for torch.optim give its result after a change of import."""

import copy
import inspect
import multiprocessing
import pickle
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch._subclasses import FakeTensorMode

from truestep.impl import optim

ELEMENTWISE = ["Adadelta", "Adagrad", "Adam", "AdamW", "Adamax", "ASGD", "NAdam", "RAdam", "RMSprop", "Rprop"]
DENSE = [*ELEMENTWISE, "SGD", "Adafactor", "Muon"]
OPTIONS = {"SGD": {"momentum": 0.5}}
QUICK = ("NAdam", "SGD", "Adafactor")


def on_every_backend(names):
    """By default every class runs on its first back end, and a few on the others."""
    cases = [
        pytest.param(name, flags, id=f"{name}-{'-'.join(flags)}", marks=[pytest.mark.deep] * deep)
        for name in names
        for flags in ({}, {"foreach": True}, {"fused": True}, {"capturable": True})
        if flags.keys() <= inspect.signature(getattr(optim, name)).parameters.keys()
        for deep in [bool(flags) and name not in QUICK]
    ]
    return pytest.mark.parametrize(("name", "flags"), cases)


def matrix(dtype=torch.float32):
    return torch.nn.Parameter(torch.linspace(-1, 2, 6).view(2, 3).to(dtype))


def train(optimizer, steps=3):
    params = [param for group in optimizer.param_groups for param in group["params"]]
    for step in range(steps):
        for param in params:
            grad = torch.linspace(2 - step, 3, 6, device="cpu", dtype=torch.float32).view(2, 3)
            grad = grad.to(param.grad_dtype)
            param.grad = grad.to_sparse() if isinstance(optimizer, torch.optim.SparseAdam) else grad
        optimizer.step()
    return [params, [optimizer.state.get(param, {}) for param in params]]


def assert_as_in_torch(program, name, flags):
    """`program` takes a class and its options."""
    options = {"lr": 0.125, **OPTIONS.get(name, {})}
    expected = program(getattr(torch.optim, name), options)
    torch.testing.assert_close(program(getattr(optim, name), options | flags), expected)


@on_every_backend([x for x in DENSE if x != "Muon"] + ["SparseAdam"])
def test_state_in_shared_memory_follows_every_process(name, flags):
    def program(cls, options):
        optimizer = cls([matrix().share_memory_()], **options)
        (state,) = train(optimizer)[1]
        state |= {key: torch.as_tensor(value).share_memory_() for key, value in state.items()}
        train(optimizer, 2)
        worker = multiprocessing.get_context("fork").Process(target=train, args=[optimizer])
        worker.start()
        worker.join()
        assert state.get("step", 8) == 8
        return train(optimizer, 1)

    assert_as_in_torch(program, name, flags)


@pytest.mark.parametrize("flags", [{}, {"fused": True}, {"capturable": True}])
@pytest.mark.parametrize("count", [lambda: torch.zeros(()), lambda: torch.zeros(1), lambda: torch.tensor(0)])
def test_workers_that_load_shared_state_go_on_sharing_it(flags, count, param):
    first, second = (optim.Adam([weight], lr=0.25, eps=0, **flags) for weight in [param(0.0)] * 2)
    (weight,) = first.param_groups[0]["params"]
    state = {"step": count(), "exp_avg": torch.zeros(3), "exp_avg_sq": torch.zeros(3)}
    first.state[weight] = {key: value.share_memory_() for key, value in state.items()}
    second.load_state_dict(first.state_dict())
    for optimizer in [first, second] * 3:
        optimizer.step()
    assert state["step"] == 6
    torch.testing.assert_close(weight, torch.full((3,), -1.5))


def test_threads_that_share_an_optimizer_lose_no_step(param):
    optimizer = optim.Adam([weight := param(0.0)], lr=0.25, betas=(0.0, 0.0), eps=0, fused=True)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: optimizer.step(), range(200)))
    assert (optimizer.state[weight]["step"], weight.tolist()) == (200, [-50] * 3)


@on_every_backend([*ELEMENTWISE, "Adafactor", "SparseAdam"])
def test_a_count_goes_on_past_float32s_and_through_checkpoints(name, flags):
    optimizer = getattr(optim, name)([weight := matrix(), matrix()], **flags)
    train(optimizer, 1)
    optimizer.state[weight]["step"] += 2**24 - 3
    assert [float(state["step"]) for state in train(optimizer, 5)[1]] == [2**24 + 3, 6]
    theirs = getattr(torch.optim, name)([matrix(), matrix()])
    checkpoint = copy.deepcopy(optimizer.state_dict())
    checkpoint["param_groups"][0] |= {"capturable": False, "fused": None}
    theirs.load_state_dict(checkpoint)
    train(theirs, 1)
    optimizer.load_state_dict(theirs.state_dict())
    optimizer.load_state_dict(optimizer.state_dict())
    assert [float(state["step"]) for state in train(optimizer, 1)[1]] == [2**24 + 5, 8]


def test_a_count_on_a_device_is_wide_from_the_start(param):
    optimizer = optim.NAdam([weight := param(torch.ones(3, device="meta"), None)], capturable=True)
    weight.grad = torch.ones_like(weight)
    for _ in range(3):
        optimizer.step()
    state = optimizer.state[weight]
    assert (state["step"].dtype, state["mu_product"].dtype) == (torch.float64, torch.float32)


@pytest.mark.parametrize("cls", [optim.Adam, optim.Adafactor])
def test_a_shared_count_that_cannot_go_on_is_refused(cls):
    (weight,), (state,) = train(optimizer := cls([matrix()]), 1)
    state["step"].share_memory_().fill_(2**24 - 2)
    before = train(optimizer, 2)[0][0].clone()
    with pytest.raises(optim.StepRefused, match="Share a float64 tensor"):
        optimizer.step()
    assert torch.equal(weight, before)


@on_every_backend([*DENSE, "SparseAdam"])
def test_setstate_resets_or_replaces_the_state(name, flags):
    if name == "Adagrad" and torch.__version__ < "2.13":
        pytest.skip("this torch's own Adagrad makes its state only when it is built")

    def program(cls, options):
        train(optimizer := cls([matrix()], **options))
        optimizer.__setstate__({"state": defaultdict(dict)})
        train(optimizer)
        kept = optimizer.state
        optimizer.__setstate__({"param_groups": optimizer.param_groups})
        optimizer.__setstate__({"state": kept, "param_groups": optimizer.param_groups})
        assert optimizer.state is kept
        return train(optimizer)

    assert_as_in_torch(program, name, flags)


@on_every_backend([*DENSE, "SparseAdam"])
def test_a_subclass_keeps_its_own_options_and_attributes(name, flags):
    if name == "Adagrad" and torch.__version__ < "2.13":
        pytest.skip("this torch's own Adagrad makes its state only when it is built")

    def program(cls, options):
        class Sharp(cls):
            def __init__(self, params, **given):
                super().__init__(params, **given)
                self.backend, self.grad_scale = (
                    "nccl",
                    None if name.startswith(("Ada", "SGD")) else 4,
                )
                for held in (self.defaults, *self.param_groups):
                    for key in ("rho", "alpha", "betas", "etas", "momentum_decay", "lambd", "nesterov"):
                        held.setdefault(key, -2.0)

            def __getstate__(self):
                return vars(self)

        train(optimizer := Sharp([matrix()], **options))
        optimizer.load_state_dict(optimizer.state_dict())
        optimizer.add_param_group({"params": [matrix()]})
        return train(copy.deepcopy(optimizer))

    assert_as_in_torch(program, name, {key: x for key, x in flags.items() if key != "fused"})


@on_every_backend(DENSE)
def test_a_subclass_that_overrides_init_group_is_obeyed(name, flags):
    def program(cls, options):
        class Clipped(cls):
            def _init_group(self, group, params, grads, *state):
                found = super()._init_group(group, params, grads, *state)
                grads[:] = [grad.clamp(max=1) for grad in grads]
                return found

        getattr(torch.optim, name)([matrix()])  # Now torch's step calls the hooks too.
        optimizer, calls = Clipped([matrix()], **options), []
        optimizer.register_step_post_hook(lambda *_: calls.append(None))
        return train(optimizer), len(calls)

    assert_as_in_torch(program, name, {key: x for key, x in flags.items() if key != "capturable"})


def test_a_subclass_may_skip_the_constructor_and_use_a_mixin():
    class Counting(torch.optim.Optimizer):
        def __init__(self, params, defaults):
            super().__init__(params, defaults | {"counted": True})

    class Mixed(optim.AdamW, Counting, metaclass=type("Registered", (type,), {})):
        pass

    class Signed(optim.SGD):
        def __init__(self, params):
            super(optim.SGD, self).__init__(params, {"rate": 1})

    assert train(mixed := Mixed([matrix()]))[1][0]["step"] == 3
    assert mixed.param_groups[0]["counted"]
    signed = Signed([matrix()])
    signed.load_state_dict(signed.state_dict())
    assert signed.param_groups[0].keys() == {"params", "rate"}


def test_the_attributes_of_an_optimizer_that_has_stepped_can_be_pickled():
    train(optimizer := optim.Adam([matrix()], fused=True))
    twin = optim.Adam.__new__(optim.Adam)
    vars(twin).update(pickle.loads(pickle.dumps(vars(optimizer))))
    torch.testing.assert_close(train(twin), train(optimizer), rtol=0, atol=0)


@pytest.mark.parametrize("grad_dtype", [torch.float64, None])
@on_every_backend(["SGD", "Adagrad", "Adadelta", "RMSprop", "Rprop"])
def test_gradients_or_a_model_in_another_dtype(name, flags, grad_dtype):
    def program(cls, options):
        optimizer = cls([weight := matrix()], **options)
        if grad_dtype:
            weight.grad_dtype = grad_dtype
        else:
            weight.data = weight.double()
        return train(optimizer)

    assert_as_in_torch(program, name, flags)


@on_every_backend([*DENSE, "Lion", "SparseAdam"])
def test_float32_gradients_are_not_rounded_to_a_bfloat16_parameter(name, flags):
    """One step is that of a float32 parameter, rounded once. A resume changes nothing."""
    options = {"lr": 0.125, **OPTIONS.get(name, {}), **flags}
    narrow, wide = matrix(torch.bfloat16), torch.nn.Parameter(matrix(torch.bfloat16).float())
    narrow.grad_dtype = torch.float32
    optimizer = getattr(optim, name)([narrow], **options)
    train(optimizer, 1), train(getattr(optim, name)([wide], **options), 1)
    torch.testing.assert_close(narrow, wide.bfloat16())
    saved = copy.deepcopy(optimizer.state_dict())
    optimizer.load_state_dict(saved)
    torch.testing.assert_close(optimizer.state_dict()["state"], saved["state"], rtol=0, atol=0)


@pytest.mark.parametrize("assigned", [False, True])
@on_every_backend(QUICK)
def test_a_scaler_follows_the_attribute_that_is_assigned(name, flags, assigned):
    weight, twin = matrix(), matrix()
    scaled, plain = (getattr(optim, name)([x], **flags) for x in (weight, twin))
    scaled._step_supports_amp_scaling, seen = assigned, []
    scaled.register_step_pre_hook(lambda *_: seen.append(hasattr(scaled, "found_inf")))
    scaler = torch.amp.GradScaler("cpu", init_scale=4)
    for value in (1.0, torch.inf, 3.0):
        weight.grad, twin.grad = scaler.scale(torch.full((2, 3), value)), torch.full((2, 3), value)
        scaler.step(scaled)
        scaler.update()
        if value < torch.inf:
            plain.step()
    torch.testing.assert_close(weight, twin)
    assert set(seen) == {assigned}


def test_a_subclass_that_may_unscale_by_itself_is_not_unscaled_twice(param):
    class Unscaling(optim.RMSprop):
        _step_supports_amp_scaling = True

        def step(self):
            super().step()

    optimizer, scaler = Unscaling([weight := param()]), torch.amp.GradScaler("cpu")
    weight.grad = scaler.scale(weight.grad)
    with pytest.raises(optim.StepRefused, match="may already have unscaled"):
        scaler.step(optimizer)
    assert weight.tolist() == [1] * 3


def test_a_group_may_turn_nesterovs_momentum_off():
    def program(cls, options):
        return train(cls([{"params": [matrix()], "momentum": 0}], nesterov=True, **options))

    assert_as_in_torch(program, "SGD", {})


def test_adagrad_keeps_the_state_of_a_parameter_that_is_regrouped():
    def program(cls, options):
        train(optimizer := cls([weight := matrix()], **options))
        optimizer.param_groups.clear()
        optimizer.add_param_group({"params": [weight]})
        return train(optimizer)

    assert_as_in_torch(program, "Adagrad", {})


@pytest.mark.parametrize(("device", "dtype"), [("meta", torch.bfloat16), ("meta", torch.float64)])
@on_every_backend([*DENSE, "Lion", "SparseAdam"])
def test_torchs_default_device_and_dtype_change_nothing(name, flags, device, dtype):
    def program(weight):
        train(optimizer := getattr(optim, name)([weight], **OPTIONS.get(name, {}), **flags))
        optimizer.load_state_dict(optimizer.state_dict())
        if "fused" in flags:
            optimizer.grad_scale, optimizer.found_inf = (torch.tensor(x, device="cpu") for x in (2.0, 0.0))
        return train(optimizer)

    expected, weight = program(matrix()), matrix()
    torch.set_default_dtype(dtype)
    with torch.device(device):
        found = program(weight)
    torch.set_default_dtype(torch.float32)
    torch.testing.assert_close(found[0], expected[0])


@pytest.mark.parametrize("name", ["AdamW", "NAdam", "Adagrad", "SGD"])
def test_memory_can_be_estimated_on_fake_tensors(name):
    def program(cls, options):
        with FakeTensorMode():
            (state,) = train(cls([matrix()], **options))[1]
            return {key: x.nbytes if x.dim() else x.item() for key, x in state.items()}

    assert_as_in_torch(program, name, {})
