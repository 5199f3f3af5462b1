"""MuonAdamW: which parameters go where, and that each part steps as its own class does."""

import copy
import io
import pickle

import pytest
import torch
from torch import nn
from torch.distributed.checkpoint import state_dict as dcp

from truestep.impl import optim
from truestep.impl.compiler import encodings
from truestep.impl.optim import MuonAdamW, StepRefused

SHAPES = [(6, 4), (5,), (4, 70), (6, 4), ()]
FORMATS = [
    {},
    {"state_format": "float32"},
    {"state_format": "8bit", "rounding": "kahan"},
    {"state_format": "bfloat16", "rounding": "stochastic"},
]


class Language(nn.Module):
    def __init__(self, tied=False):
        super().__init__()
        self.table = nn.Embedding(11, 8)
        self.pos_emb = nn.Parameter(torch.zeros(3, 8))
        self.hidden = nn.Linear(8, 8)
        self.norm = nn.LayerNorm(8)
        self.out = nn.Linear(8, 11)
        if tied:
            self.out.weight = self.table.weight

    def forward(self, tokens):
        return self.out(self.norm(self.hidden(self.table(tokens) + self.pos_emb).relu()))


def tensors(dtype=torch.float32, shapes=SHAPES):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(x, generator=generator).to(dtype).requires_grad_() for x in shapes]


def give_gradients(params, seed, scale=1.0):
    generator = torch.Generator().manual_seed(seed)
    for param in params:
        param.grad = (torch.randn(param.shape, generator=generator) * scale).to(param.dtype)


def run(params, *optimizers, steps=range(3)):
    for seed in steps:
        give_gradients(params, seed)
        for optimizer in optimizers:
            optimizer.step()
    return params


def assert_same(ours, theirs):
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


def hidden_in(model, optimizer):
    return [name for name, param in model.named_parameters() if optimizer.uses_muon(param)]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
@pytest.mark.parametrize("flag", [{}, {"foreach": True}, {"foreach": False}])
def test_it_takes_the_steps_of_muon_and_adamw(dtype, flag):
    ours, theirs = tensors(dtype), tensors(dtype)
    both = MuonAdamW(ours, **flag)
    muon = optim.Muon([x for x in theirs if x.dim() == 2], adjust_lr_fn="match_rms_adamw", **flag)
    rest = [x for x in theirs if x.dim() != 2]
    adamw = optim.AdamW(rest, betas=(0.9, 0.95), weight_decay=0.1, **(flag or {"fused": True}))
    assert_same(run(ours, both), run(theirs, muon, adamw))
    assert_same([both.state[x] for x in ours], [{**muon.state, **adamw.state}[x] for x in theirs])


def test_each_option_reaches_its_part():
    ours, theirs = tensors(), tensors()
    shared = {"lr": 0.03, "weight_decay": 0.2}
    of_muon = {"momentum": 0.7, "nesterov": False, "ns_coefficients": (2, -1.5, 0.5), "ns_steps": 3}
    of_muon["adjust_lr_fn"] = "original"
    of_adamw = {"betas": (0.6, 0.8), "eps": 0.1}
    groups = [{"params": ours[:1], "use_muon": True}, {"params": ours[1:], "use_muon": False}]
    both = MuonAdamW(groups, ns_eps=9.0, **shared, **of_muon, **of_adamw)
    muon = optim.Muon(theirs[:1], eps=9.0, **shared, **of_muon)
    assert_same(run(ours, both), run(theirs, muon, optim.AdamW(theirs[1:], fused=True, **shared, **of_adamw)))


def test_maximize_is_the_step_for_the_negated_gradient():
    ours, theirs = tensors(), tensors()
    give_gradients(ours, 0)
    give_gradients(theirs, 0, scale=-1)
    MuonAdamW(ours, maximize=True).step()
    MuonAdamW(theirs).step()
    assert_same(ours, theirs)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_a_kernel_is_a_matrix_with_a_row_for_each_output_channel(layout):
    (matrix,) = tensors(shapes=[(4, 18)])
    kernel = matrix.detach().view(4, 2, 3, 3).clone(memory_format=layout)
    run([kernel], MuonAdamW([kernel]))
    run([matrix], MuonAdamW([matrix]))
    torch.testing.assert_close(kernel.flatten(1), matrix)


def test_the_split_is_the_best_that_the_input_allows():
    model = Language()
    assert hidden_in(model, MuonAdamW(model)) == ["hidden.weight"]
    assert hidden_in(model, MuonAdamW(model.named_parameters())) == ["table.weight", "hidden.weight"]
    matrices = [name for name, x in model.named_parameters() if x.dim() == 2]
    assert hidden_in(model, MuonAdamW(model.parameters())) == matrices
    tied = Language(tied=True)
    assert hidden_in(tied, MuonAdamW(tied)) == ["hidden.weight"]
    layers = [nn.Conv2d(3, 4, 3), nn.Conv2d(4, 4, 3, groups=4), nn.Conv1d(4, 4, 3), nn.Linear(4, 2)]
    model = nn.Sequential(*layers)
    assert hidden_in(model, MuonAdamW(model)) == ["0.weight", "2.weight"]
    with pytest.raises(ValueError, match="none of this optimizer's groups"):
        MuonAdamW(model).uses_muon(torch.ones(2, 2))


def test_the_names_of_well_known_models():
    hidden = ["h.0.attn.c_attn.weight", "layer.0.output.dense.weight", "self_attn.in_proj_weight"]
    hidden += ["mlp.shared_expert.up_proj.weight", "pos_ffn.w_1.weight", "lm_head.dense.weight"]
    others = ["transformer.wte.weight", "model.embed_tokens.weight", "embeddings.word_embeddings.weight"]
    others += ["tok_emb.weight", "patch_embed.proj.weight", "attn.relative_position_bias_table"]
    others += ["shared.weight", "lm_head.weight", "classifier.weight", "head.fc.weight", "embed_out.weight"]
    params = {name: torch.ones(2, 2) for name in others + hidden}
    for given in (params.items(), [{"params": list(params.items())}]):
        optimizer = MuonAdamW(given)
        assert [name for name, x in params.items() if optimizer.uses_muon(x)] == hidden


def test_the_last_layer_of_a_block_is_no_head():
    params = {"wte.weight": torch.ones(2, 2), "h.0.mlp.c_proj.weight": torch.ones(2, 2)}
    assert list(map(MuonAdamW(params.items()).uses_muon, params.values())) == [False, True]


def test_two_models_may_have_the_same_names():
    first, second = (nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3)) for _ in range(2))
    optimizer = MuonAdamW([*first.named_parameters(), *second.named_parameters()])
    assert "0.weight" in hidden_in(first, optimizer)
    assert hidden_in(second, optimizer) == ["0.weight"]


def test_groups_stay_as_they_were_given():
    params = tensors()
    groups = [{"params": params[:2]}, {"params": params[2], "use_fallback": True}]
    optimizer = MuonAdamW(groups)
    optimizer.add_param_group({"params": params[3], "lr": 0.0})
    assert [len(group["params"]) for group in optimizer.param_groups] == [2, 1, 1]
    assert [optimizer.uses_muon(x) for x in params[:4]] == [True, False, False, True]
    assert [optimizer.backend(i).name for i in range(3)] == ["fused-cpu", "fused-cpu", "loop"]
    assert optimizer.backend(0).reason.endswith("Muon's matrices take loop")
    moved = [not torch.equal(*pair) for pair in zip(run(params, optimizer), tensors(), strict=True)]
    assert moved == [True, True, True, False, False]
    assert ["exp_avg" in optimizer.kernel_source(i) for i in (0, 1, -1)] == [True, True, False]


@pytest.mark.parametrize(
    ("flag", "name"),
    [({"fused": False}, "loop"), ({"foreach": True}, "foreach"), ({"fused": True}, "fused-cpu")],
)
def test_a_flag_or_the_device_chooses_the_back_end(flag, name):
    assert MuonAdamW(tensors(), **flag).backend().name == name
    assert MuonAdamW([torch.ones(3, device="meta")]).backend().name == "loop"


@pytest.mark.parametrize(
    ("group", "message"),
    [
        ({"params": [torch.ones(3)], "use_muon": True}, "Muon takes matrices"),
        ({"params": [torch.ones(3, 3) * 1j], "use_muon": True}, "it is complex"),
        ({"params": [torch.ones(3)], "use_muon": "no"}, "Invalid use_muon"),
        ({"params": [torch.ones(3)], "ns_steps": 2.5}, "whole number"),
        ({"params": [torch.ones(3)], "adjust_lr_fn": "rms"}, "rms is not supported"),
        ({"params": [torch.ones(3)], "differentiable": True}, "no differentiable"),
    ],
)
def test_a_bad_group_is_refused(group, message):
    optimizer = MuonAdamW(tensors())
    with pytest.raises(ValueError, match=message):
        optimizer.add_param_group(group)
    assert len(optimizer.param_groups) == 1


@pytest.mark.parametrize("bad", [1, 3])
def test_a_step_that_either_part_refuses_changes_nothing(bad):
    params = tensors()
    run(params, optimizer := MuonAdamW(params))
    before = copy.deepcopy([params, optimizer.state_dict()["state"]])
    params[bad].grad = params[bad].grad.to_sparse()
    with pytest.raises(StepRefused, match=f"parameter {bad} of group 0"):
        optimizer.step()
    assert_same([params, optimizer.state_dict()["state"]], before)


@pytest.mark.parametrize("given", [lambda x: x, nn.Module.parameters, nn.Module.named_parameters])
def test_a_model_learns_under_one_cycle(given):
    torch.manual_seed(0)
    model, tokens, losses = Language(), torch.randint(11, (16, 3)), []
    optimizer = MuonAdamW(given(model))
    schedule = optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=40)

    def closure():
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(tokens).flatten(0, 1), (tokens.flatten() + 1) % 11)
        loss.backward()
        return loss

    optimizer.register_step_post_hook(lambda *_: losses.append(None))
    for _ in range(40):
        loss = optimizer.step(closure)
        losses[-1] = loss.item()
        schedule.step()
    assert len(losses) == 40
    assert losses[-1] < losses[0] / 10


def through_a_file(optimizer, options):
    torch.save(optimizer.state_dict(), file := io.BytesIO())
    fresh = MuonAdamW(copy.deepcopy(optimizer.param_groups[0]["params"]), **options)
    fresh.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    return fresh


@pytest.mark.parametrize("options", FORMATS)
@pytest.mark.parametrize(
    "duplicate", [through_a_file, lambda x, _: copy.deepcopy(x), lambda x, _: pickle.loads(pickle.dumps(x))]
)
def test_a_resume_is_exact(options, duplicate):
    model = Language().bfloat16()
    run(params := list(model.parameters()), optimizer := MuonAdamW(model, lr=0.01, **options))
    twin = duplicate(optimizer, options)
    others = twin.param_groups[0]["params"]
    assert_same(run(others, twin, steps=[3, 4]), run(params, optimizer, steps=[3, 4]))


@pytest.mark.parametrize("flat", [False, True])
def test_torchs_distributed_checkpoint(flat):
    model = Language()
    run(list(model.parameters()), optimizer := MuonAdamW(model))
    how = dcp.StateDictOptions(flatten_optimizer_state_dict=flat)
    saved = copy.deepcopy(dcp.get_optimizer_state_dict(model, optimizer, options=how))
    twin = copy.deepcopy(model)
    twin.zero_grad()
    dcp.set_optimizer_state_dict(twin, fresh := MuonAdamW(twin), saved, options=how)
    assert_same(run(list(twin.parameters()), fresh), run(list(model.parameters()), optimizer))


def test_another_optimizers_checkpoint_is_refused():
    run(params := tensors(), adamw := optim.AdamW(params))
    with pytest.raises(ValueError, match="not MuonAdamW's"):
        MuonAdamW(params).load_state_dict(adamw.state_dict())


@pytest.mark.parametrize("flag", [{}, {"fused": True}])
def test_a_grad_scaler_unscales_and_skips_both_parts(flag):
    ours, theirs = tensors(), tensors()
    optimizer, scaler = MuonAdamW(ours, ns_eps=50.0, **flag), torch.amp.GradScaler("cpu", init_scale=64)
    for seed, factor in [(9, torch.inf), (0, 1), (1, 1), (2, 1)]:
        give_gradients(ours, seed, scaler.scale(torch.ones(())))
        ours[0].grad *= factor
        scaler.step(optimizer)
        scaler.update()
    assert_same(ours, run(theirs, MuonAdamW(theirs, ns_eps=50.0, **flag)))


def test_the_norm_is_over_both_parts_of_all_groups():
    ours, theirs = tensors(torch.float64), tensors(torch.float64)
    clipping = MuonAdamW([{"params": ours[:2]}, {"params": ours[2:]}], max_grad_norm=0.5)
    plain = MuonAdamW(theirs)
    for seed in range(3):
        give_gradients(ours, seed, 3**seed)
        give_gradients(theirs, seed, 3**seed)
        norm = nn.utils.clip_grad_norm_(theirs, 0.5)
        clipping.step()
        plain.step()
        torch.testing.assert_close(clipping.grad_norm, norm)
    torch.testing.assert_close([ours, clipping.state[ours[0]]], [theirs, plain.state[theirs[0]]])
    before = copy.deepcopy(ours)
    ours[0].grad[0, 0] = torch.nan
    clipping.step()
    assert clipping.grad_norm.isnan()
    assert_same(ours, before)


@pytest.mark.parametrize("rounding", ["nearest", "stochastic", "kahan"])
def test_small_steps_of_a_half_precision_matrix_add_up(rounding):
    moved = []
    for dtype in (torch.float32, torch.bfloat16):
        matrix = torch.full((32, 64), 1.5, dtype=dtype)
        optimizer = MuonAdamW([matrix], lr=1e-3, rounding=rounding)
        run([matrix], optimizer, steps=[0] * 150)
        moved.append(matrix.float() - 1.5)
    share = (moved[0] * moved[1]).sum() / moved[0].square().sum()
    assert share == 0 if rounding == "nearest" else 0.95 < share < 1.05


@pytest.mark.parametrize("state_format", ["bfloat16", "8bit"])
def test_the_momentum_is_stored_with_the_documented_noise(state_format):
    (matrix,) = tensors(shapes=[(3, 64)])
    run([matrix], optimizer := MuonAdamW([matrix], momentum=0.5, state_format=state_format), steps=[0])
    noise = encodings.Noise(torch.tensor(1), torch.arange(3).unsqueeze(1)).of(2)
    state = optimizer.state[matrix]
    if state_format == "8bit":
        codes, scales = encodings.encode_blocks(matrix.grad / 2, noise)
        assert_same([state["momentum_buffer_codes"], state["momentum_buffer_scales"][:, 0]], [codes, scales])
    else:
        assert_same(
            state["momentum_buffer"], encodings.encode_stochastic(matrix.grad / 2, torch.bfloat16, noise)
        )


@pytest.mark.parametrize("options", FORMATS[1:])
def test_a_format_follows_float32(options):
    ours, theirs = tensors(), tensors()
    run(theirs, plain := MuonAdamW(theirs, lr=0.01))
    run(ours, optimizer := MuonAdamW(ours, lr=0.01))
    narrow = MuonAdamW(ours, **options)
    narrow.load_state_dict(optimizer.state_dict())
    start = theirs[2].detach().clone()
    run(ours, narrow, steps=range(3, 9))
    run(theirs, plain, steps=range(3, 9))
    assert (ours[2] - theirs[2]).norm() < 0.05 * (theirs[2] - start).norm()
