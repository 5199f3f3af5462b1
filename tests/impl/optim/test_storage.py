"""What `state_format` and `rounding` promise: sizes, no stalling, and the same bits everywhere."""

import functools
import math

import pytest
import torch
from stored_runs import FLAGS, FORMATS, assert_same_bits, make, new_params, run, set_grads, snapshot

from truestep.impl import optim
from truestep.impl.optim.backends import blockwise

NOISY = [x for x in FORMATS if x != "float32"]
EIGHT_BITS = {"state_format": "8bit", "rounding": "kahan"}
deep = functools.partial(pytest.param, marks=pytest.mark.deep)


@pytest.mark.parametrize(
    ("dtype", "options", "most"),
    [
        (torch.float32, {"state_format": "8bit"}, 2.25),
        (torch.bfloat16, {"state_format": "8bit", "rounding": "stochastic"}, 2.25),
        (torch.float32, {"state_format": "bfloat16"}, 4.01),
        (torch.bfloat16, {"rounding": "stochastic"}, 4.01),
        (torch.bfloat16, {"rounding": "kahan"}, 6.01),
        (torch.bfloat16, {"state_format": "float32"}, 8.01),
    ],
)
def test_adamw_keeps_no_more_bytes_for_each_parameter_than_its_format_needs(dtype, options, most):
    params = new_params(dtype, [(100, 70), (70,), (3, 3, 3)])
    optimizer = run(make("AdamW", params, **options), 2)
    for states in (optimizer.state, optimizer.state_dict()["state"]):
        held = sum(x.untyped_storage().nbytes() for state in states.values() for x in state.values())
        assert most - 0.25 < held / sum(x.numel() for x in params) <= most


@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        (torch.float32, FORMATS["8bit"]),
        (torch.float32, FORMATS["bfloat16"]),
        deep(torch.bfloat16, FORMATS["stochastic"]),
        deep(torch.bfloat16, FORMATS["kahan"]),
    ],
)
def test_after_gradients_fall_tenfold_the_step_is_within_a_tenth_of_float32s(dtype, options):
    """Rounded to nearest, the second moment would stay where it is, and the step be a tenth as long."""
    sizes = 10 ** torch.empty(2048).uniform_(-2, 0)
    grads = (1 + torch.randn(61, 2048)) * sizes
    moved = []
    for kind, chosen in ((dtype, options), (torch.float32, {})):
        param = torch.zeros(2048, dtype=kind)
        optimizer = optim.AdamW([param], lr=1e-3, fused=True, **chosen)
        for steps, scale in ((1000, 1), (5000, 0.1)):
            scaled = (grads * scale).to(kind).unbind()
            for step in range(steps):
                param.grad = scaled[step % 61]
                optimizer.step()
        param.zero_()
        optimizer.step()
        moved.append(param.float().abs().mean())
    assert 0.9 < moved[0] / moved[1] < 1.1


@pytest.mark.parametrize("rounding", ["stochastic", "kahan"])
@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        ("AdamW", torch.bfloat16),
        deep("AdamW", torch.float16),
        deep("SGD", torch.bfloat16),
        ("SGD", torch.float16),
    ],
)
def test_a_thousand_steps_of_a_fortieth_of_the_spacing_add_up(name, dtype, rounding):
    param = torch.full((4096,), 1.75, dtype=dtype)
    param.grad, lr = torch.ones_like(param), torch.finfo(dtype).eps / 40
    optimizer = getattr(optim, name)([param], lr=lr, weight_decay=0, rounding=rounding, fused=True)
    for _ in range(1000):
        optimizer.step()
    share = (1.75 - param.double()) / (1000 * lr)
    assert abs(share.mean() - 1) < 0.05
    assert rounding == "stochastic" or (share - 1).abs().max() < 0.05


@pytest.mark.parametrize(
    ("name", "stored_as"),
    [
        *(("AdamW", x) for x in ("8bit+kahan", "stochastic")),
        ("Lamb", "8bit+kahan"),
        *(deep(name, x) for name in ("SGD", "Lion", "StableAdamW", "AdEMAMix") for x in NOISY),
    ],
)
def test_the_back_ends_have_the_same_bits(name, stored_as):
    flags = [*FLAGS.values(), {"capturable": True}] if name == "AdamW" else FLAGS.values()
    first, *others = (snapshot(run(make(name, new_params(), **FORMATS[stored_as], **x), 4)) for x in flags)
    for other in others[:2]:
        assert_same_bits(other, first)
    for other in others[2:]:  # torch's powers on the device may differ from the host's in the last bit.
        assert [x.keys() for x in other] == [x.keys() for x in first]
        torch.testing.assert_close([x["param"] for x in other], [x["param"] for x in first])


def transposed(x):
    return x.transpose(0, -1).contiguous().transpose(0, -1)


def channels_last(x):
    return x.contiguous(memory_format=torch.channels_last) if x.dim() == 4 else x


def sliced(x):
    return x.new_zeros((*x.shape, 3))[..., 1].copy_(x)


def at_an_odd_offset(x):
    return x.new_zeros(x.numel() + 1)[1:].view(x.shape).copy_(x)


@pytest.mark.parametrize("flags", ["loop", "fused"])
@pytest.mark.parametrize("layout", [transposed, channels_last, sliced, at_an_odd_offset])
@pytest.mark.parametrize(("name", "stored_as"), [("AdamW", "stochastic"), ("Lamb", "8bit+kahan")])
def test_strides_make_no_difference(name, stored_as, layout, flags, monkeypatch):
    monkeypatch.setattr(blockwise, "_CPU_BLOCKS", 2)  # Some tensors are then cut, and others joined.
    results = [
        snapshot(run(make(name, params, **FORMATS[stored_as], **FLAGS[flags]), 3))
        for params in (new_params(), list(map(layout, new_params())))
    ]
    assert_same_bits(*results)


@pytest.mark.parametrize("flags", ["loop", "fused"])
def test_threads_and_torchs_seed_make_no_difference(flags):
    results = []
    for threads in (1, 3):
        torch.set_num_threads(threads)
        before = torch.manual_seed(threads).get_state()
        params = new_params(shapes=[(1031, 129), (67,)])
        results.append(snapshot(run(make("Lamb", params, **EIGHT_BITS, **FLAGS[flags]), 2)))
        assert torch.equal(torch.get_rng_state(), before)
    assert_same_bits(*results)


@pytest.mark.parametrize("flags", ["loop", "fused"])
def test_groups_and_the_order_of_parameters_make_no_difference(flags):
    params = new_params()
    expected = snapshot(run(make("Lamb", new_params(), **EIGHT_BITS, **FLAGS[flags]), 3))
    groups = [{"params": params[:1:-1]}, {"params": []}, {"params": params[1::-1]}]
    assert_same_bits(snapshot(run(make("Lamb", groups, **EIGHT_BITS, **FLAGS[flags]), 3), params), expected)


def test_a_group_has_its_own_format():
    first, second = new_params(shapes=[(5,), (7,)])
    optimizer = run(make("AdamW", [{"params": [first], **EIGHT_BITS}, {"params": [second]}]), 2)
    alone = [
        snapshot(run(make("AdamW", [param], **options), 2))[0]
        for param, options in zip(new_params(shapes=[(5,), (7,)]), (EIGHT_BITS, {}), strict=True)
    ]
    assert_same_bits(snapshot(optimizer), alone)
    assert ["storage_version" in group for group in optimizer.param_groups] == [True, False]


def test_without_the_keywords_groups_have_only_torchs_keys():
    ours, theirs = (module.AdamW(new_params()) for module in (optim, torch.optim))
    assert ours.state_dict()["param_groups"] == theirs.state_dict()["param_groups"]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_rounding_leaves_wider_parameters_alone(dtype):
    results = [snapshot(run(make("SGD", new_params(dtype), rounding=x), 2)) for x in ("nearest", "kahan")]
    assert_same_bits(*results)


@pytest.mark.parametrize(
    ("name", "dtype", "options", "says"),
    [
        ("ASGD", torch.float32, FORMATS["8bit"], "'ax' holds weights"),
        ("ScheduleFreeAdamW", torch.float32, FORMATS["8bit"], "'z' holds weights"),
        ("RMSprop", torch.float32, {"centered": True, **FORMATS["8bit"]}, "root of a difference"),
        ("RMSprop", torch.float32, {"centered": True, **FORMATS["bfloat16"]}, "root of a difference"),
        ("Adam", torch.complex64, FORMATS["bfloat16"], "cannot hold complex"),
        ("Adam", torch.float32, {"differentiable": True, **FORMATS["8bit"]}, "no derivative"),
        ("Adam", torch.float32, {"differentiable": True, **FORMATS["kahan"]}, "no derivative"),
        ("Adam", torch.float32, {"state_format": torch.bfloat16}, "Did you mean.*as a string"),
        ("Adam", torch.float32, {"state_format": 8}, "Invalid state_format: 8"),
        ("Adam", torch.float32, {"rounding": None}, "Invalid rounding: None"),
        ("SparseAdam", torch.float32, FORMATS["8bit"], "only the listed elements"),
    ],
)
def test_what_cannot_be_stored_is_refused_when_it_is_asked_for(name, dtype, options, says):
    first, second = new_params(dtype, [(3,), (4,)])
    with pytest.raises(ValueError, match=says):
        make(name, [first], **options)
    optimizer = make(name, [first])
    with pytest.raises(ValueError, match=says):
        optimizer.add_param_group({"params": [second], **options})
    assert len(optimizer.param_groups) == 1

    optimizer.param_groups[0].update(options)
    set_grads([first], 0)
    with pytest.raises((ValueError, optim.StepRefused), match=says):
        optimizer.step()
    assert_same_bits(snapshot(optimizer), [{"param": new_params(dtype, [(3,)])[0]}])
    assert "storage_version" not in optimizer.param_groups[0]


@pytest.mark.parametrize("options", [FORMATS["8bit"], FORMATS["kahan"], {"max_grad_norm": 1.0}])
def test_a_subclass_that_takes_torchs_step_refuses_what_that_would_ignore(options):
    class Choosy(optim.AdamW):
        def _init_group(self, *args):
            return super()._init_group(*args)

    with pytest.raises(ValueError, match=f"which has no {next(iter(options))}"):
        Choosy(new_params(), **options)


def test_a_subclass_keeps_its_own_options_of_these_names():
    own = {"max_grad_norm": 1e-3, "rounding": "up", "state_format": ["its own"]}

    class Mine(optim.SGD):
        def __init__(self, params, **options):
            super().__init__(params, **options)
            for settings in (self.defaults, *self.param_groups):
                settings.update(own)

    optimizer = run(make(Mine, new_params()), 1)
    optimizer.load_state_dict(optimizer.state_dict())
    run(optimizer, range(1, 3))
    assert_same_bits(snapshot(optimizer), snapshot(run(make(optim.SGD, new_params()), 3)))
    assert optimizer.param_groups[0].items() >= {**own, "lr": 0.05}.items()
    assert optimizer.grad_norm is None


def test_a_subclass_that_passes_the_keywords_on_gets_them():
    class Mine(optim.AdamW):
        pass

    options = {**EIGHT_BITS, "max_grad_norm": 1.0}
    assert_same_bits(*(snapshot(run(make(cls, new_params(), **options), 2)) for cls in (Mine, optim.AdamW)))


def test_a_rule_keeps_its_own_options_of_these_names():
    @optim.from_rule(lr=1.0, max_grad_norm=0.5, rounding=0.25)
    def clamped(param, grad, state, h):
        return {"param": param - h.lr * grad.clamp(-h.max_grad_norm, h.max_grad_norm) + h.rounding}

    param = torch.zeros(2)
    param.grad = torch.tensor([math.inf, -0.25])
    optimizer = clamped([param])
    optimizer.step()
    assert param.tolist() == [-0.25, 0.5]
    assert optimizer.grad_norm is None
