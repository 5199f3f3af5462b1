"""The default mode: one backward pass makes one update, or raises and changes nothing."""

import copy
import gc
import itertools
import operator
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from embedding_twins import assert_alike, batch, optimizer_of_tables, twins
from torch import nn, tensor
from torch.utils.checkpoint import checkpoint

from truestep.impl.embedding import TableBatchedEmbedding
from truestep.impl.errors import StepRefused

ROW_0 = tensor([0]), tensor([0, 1])


def ones(rule="sgd", **options):
    tables = TableBatchedEmbedding([(2, 1)], rule, lr=0.5, eps=0.0, **options)
    tables.weights[0].fill_(1)
    return tables


def rows(tables):
    return tables.weights[0].flatten().tolist()


def test_the_lookups_of_one_pass_make_one_update(make):
    ours, theirs = twins(build=make)
    for model in (ours, theirs):
        (model(batch(1), weighted=True) + model(batch(2, size=0)) + model(batch(3, size=3))).backward()
    optimizer_of_tables(theirs).step()
    assert_alike(ours, theirs)
    assert ours.tables.state_dict()["updates"] == 1


@pytest.mark.parametrize("depth", [1, 2])
@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.filterwarnings("ignore:None of the inputs")
def test_checkpointed_lookups_see_the_rows_of_forward(reentrant, depth):
    tables, dense = ones("adagrad"), torch.ones(1, requires_grad=True)
    sum(checkpointed(tables, dense, reentrant, depth) for _ in range(2)).backward()
    assert (dense.grad.item(), rows(tables), tables.state[0][0].item()) == (2, [0.5, 1], 4)


def on_a_new_thread(function):
    """As autograd runs the backward pass of a GPU."""
    with ThreadPoolExecutor(1) as pool:
        pool.submit(function).result()


def checkpointed(tables, dense, reentrant, depth=1):
    if not depth:
        return (tables(*ROW_0) * dense).sum()
    return checkpoint(lambda x: checkpointed(tables, x, reentrant, depth - 1), dense, use_reentrant=reentrant)


@pytest.mark.parametrize("run", [operator.call, on_a_new_thread])
@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpointed_lookup_is_not_repeated_on_rows_that_have_been_stepped(reentrant, run):
    tables, dense = ones(), torch.ones(1, requires_grad=True)
    first, second = checkpointed(tables, dense, reentrant), checkpointed(tables, dense, reentrant)
    run(lambda: first.backward(retain_graph=True))
    third = checkpointed(tables, dense, reentrant)
    for stale in (second, first):
        with pytest.raises(StepRefused, match="EmbeddingOptimizer"):
            run(stale.backward)
    assert rows(tables) == [0.5, 1]
    dense.grad = None
    run(third.backward)
    assert (dense.grad.item(), rows(tables)) == (0.5, [0, 1])


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.filterwarnings("ignore:None of the inputs")
def test_nested_checkpoints_train_on_whichever_thread(reentrant):
    tables, dense = ones(), torch.ones(1, requires_grad=True)
    for outer, inner in itertools.product([operator.call, on_a_new_thread], repeat=2):
        for _ in range(2):
            outer(lambda inner=inner: inner(checkpointed(tables, dense, reentrant, depth=2).backward))
    assert rows(tables) == [-3, 1]


@pytest.mark.parametrize("elsewhere", [False, True], ids=["kept graph", "other thread"])
def test_a_pass_within_a_pass_leaves_the_update_to_the_outer_one(elsewhere):
    tables = ones("adagrad")
    kept = tables(*ROW_0)

    class Nested(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.clone())

        @staticmethod
        def backward(ctx, grad):
            if elsewhere:
                with torch.enable_grad():
                    on_a_new_thread(tables(*ROW_0).backward)
            else:
                kept.backward()
            assert rows(tables) == [1, 1]
            return grad

    Nested.apply(tables(*ROW_0)).backward()
    assert (rows(tables), tables.state[0][0].item()) == ([0.5, 1], 4)


def test_a_pass_that_raises_changes_nothing_and_can_be_repeated():
    tables, first = ones(), torch.ones(1, requires_grad=True).clone()
    failure = first.register_hook(lambda _: 1 / 0)
    loss = checkpoint(lambda x: tables(*ROW_0) * x, first, use_reentrant=True) + tables(*ROW_0)
    with pytest.raises(ZeroDivisionError):
        loss.backward(retain_graph=True)
    assert rows(tables) == [1, 1]
    failure.remove()
    loss.backward()
    assert rows(tables) == [0, 1]


def test_a_gradient_for_something_else_makes_no_update():
    tables, weights = ones(), torch.ones(1, requires_grad=True)
    output = tables(*ROW_0, weights)
    assert torch.autograd.grad(output, weights, retain_graph=True) == (1,)
    output.backward(inputs=[weights], retain_graph=True)
    with pytest.raises(StepRefused, match=r"autograd\.grad cannot return"):
        torch.autograd.grad(output, list(tables.parameters()), allow_unused=True, retain_graph=True)
    assert rows(tables) == [1, 1]
    output.backward(inputs=list(tables.parameters()))
    assert rows(tables) == [0.5, 1]


def test_a_gradient_penalty_trains_as_with_embedding_bag():
    ours, theirs = twins()
    for model in (ours, theirs):
        loss = model(batch(1))
        (slope,) = torch.autograd.grad(loss, model.head, create_graph=True)
        (loss + slope.square().sum()).backward()
    optimizer_of_tables(theirs).step()
    assert_alike(ours, theirs)


def test_a_penalty_on_the_gradient_of_the_sample_weights_is_refused():
    tables, weights = ones(), torch.ones(1, requires_grad=True)
    output = tables(*ROW_0, weights)
    (slope,) = torch.autograd.grad(output, weights, create_graph=True)
    with pytest.raises(StepRefused, match="cannot be differentiated"):
        (output + slope).backward()
    assert rows(tables) == [1, 1]


@pytest.mark.parametrize(("retain", "message"), [(True, "EmbeddingOptimizer"), (False, "retain_graph=True")])
def test_a_second_pass_through_a_lookup_is_refused(retain, message):
    tables = ones()
    output = tables(*ROW_0)
    output.backward(retain_graph=retain)
    with pytest.raises(StepRefused, match=message):
        output.backward()
    assert rows(tables) == [0.5, 1]


def test_an_earlier_lookup_steps_in_its_own_pass_unless_it_needs_the_old_rows():
    tables = ones()
    first, second = tables(*ROW_0), tables(*ROW_0)
    weighted = tables(*ROW_0, torch.ones(1, requires_grad=True))
    first.backward()
    second.backward()
    with pytest.raises(StepRefused, match="rows that forward saw"):
        weighted.backward()
    assert rows(tables) == [0, 1]


def test_freezing_after_forward_stops_the_update():
    tables = ones()
    output = tables(*ROW_0)
    tables.requires_grad_(False)
    output.backward()
    assert rows(tables) == [1, 1]


def test_a_copy_made_before_backward_is_not_updated():
    tables = ones()
    output = tables(*ROW_0)
    copies = copy.deepcopy(tables), pickle.loads(pickle.dumps(tables))
    output.backward()
    assert [rows(x) for x in (tables, *copies)] == [[0.5, 1], [1, 1], [1, 1]]


def test_backward_frees_the_batch():
    output = ones()(*ROW_0)
    indices = weakref.ref(output.grad_fn.work.lookups.indices)
    gc.disable()
    try:
        output.backward()
        assert indices() is None
    finally:
        gc.enable()


class OwnScaler(torch.amp.GradScaler):
    def scale(self, outputs):
        return outputs * 8


@pytest.mark.parametrize(
    "scale",
    [
        lambda loss: torch.amp.GradScaler("cpu").scale(loss),
        lambda loss: torch.amp.GradScaler("cpu").scale(outputs=[loss])[0] / 2,
        lambda loss: next(torch.amp.GradScaler("cpu").scale(iter([loss]))),
        lambda loss: OwnScaler("cpu").scale(loss),
    ],
)
@pytest.mark.parametrize("depth", [0, 1])
def test_a_scaled_loss_is_refused(scale, depth):
    tables = ones()
    loss = checkpointed(tables, torch.ones(1, requires_grad=True), reentrant=True, depth=depth)
    with pytest.raises(StepRefused, match=r"GradScaler.*EmbeddingOptimizer"):
        scale(loss).backward()
    assert rows(tables) == [1, 1]


def test_a_scaler_that_is_disabled_or_serves_another_model_is_no_obstacle():
    tables, other = ones(), torch.ones((), requires_grad=True)
    scaled = torch.amp.GradScaler("cpu", init_scale=4).scale(other)
    with torch.autocast("cpu", torch.float16):
        torch.amp.GradScaler("cpu", enabled=False).scale(tables(*ROW_0)).backward()
    scaled.backward()
    assert (rows(tables), other.grad) == ([0.5, 1], 4)


@pytest.mark.parametrize(
    ("grad", "weight"), [(torch.nan, 1), (-torch.inf, 1), (3e38, 1), (1, torch.inf), (1e18, 1e21)]
)
def test_a_gradient_that_is_not_finite_enters_no_table(make, grad, weight):
    sound, tables = ones(), make([(2, 1)], "adagrad")
    before = copy.deepcopy(tables.state_dict())
    output = tables(tensor([1, 0, 0]), tensor([0, 1, 3]), tensor([1.0, weight, weight]))
    with pytest.raises(StepRefused, match="infinity or a NaN"):
        torch.autograd.backward([output, sound(*ROW_0)], [tensor([[1.0], [grad]]), torch.ones(1, 1)])
    torch.testing.assert_close(tables.state_dict(), before, rtol=0, atol=0)
    assert rows(sound) == [1, 1]


def test_a_gradient_that_reaches_no_row_may_be_anything(make):
    tables = make([(2, 1)], lr=0.5)
    tables.weights[0].zero_()
    tables(tensor([0, 1]), tensor([0, 1, 1, 2])).backward(tensor([[2.0**100], [torch.nan], [1]]))
    assert rows(tables) == [-(2.0**99), -0.5]


def test_a_gradient_that_a_hook_overwrites_is_refused():
    tables, bias = ones(), torch.zeros(1, requires_grad=True)
    bias.register_post_accumulate_grad_hook(lambda x: [x.grad.zero_(), None][1])
    with pytest.raises(StepRefused, match="changed in place"):
        (bias.view(1, 1) + tables(*ROW_0)).square().backward()
    assert rows(tables) == [1, 1]


def test_a_parameter_that_has_been_swapped_out_is_refused():
    tables = ones()
    with pytest.raises(StepRefused, match=r"torch\.func"):
        torch.func.functional_call(tables, {"trainable": tables.trainable * 1}, ROW_0)


def test_built_on_meta_it_gives_shapes_and_loads_with_assign():
    with torch.device("meta"):
        model = nn.Sequential(TableBatchedEmbedding([(2, 1)], "adagrad", dtype=torch.half))
    output = model[0](torch.zeros(9, dtype=torch.long, device="meta"), torch.arange(4, device="meta"))
    assert (output.shape, output.dtype, output.is_meta) == ((3, 1), torch.half, True)
    with pytest.raises(StepRefused, match="assign=True"):
        model[0](*ROW_0)
    saved = nn.Sequential(ones("adagrad")).state_dict()
    with pytest.raises(RuntimeError, match="assign=True"):
        model.load_state_dict(saved)
    model.load_state_dict(saved, assign=True)
    assert [(x.device.type, x.dtype) for x in model.parameters()] == [("cpu", torch.float32)]
    model.to("cpu")[0](*ROW_0).backward()
    assert rows(model[0]) == pytest.approx([0.5, 1])


def test_after_to_empty_the_state_is_that_of_a_new_optimizer(monkeypatch):
    tables = TableBatchedEmbedding([(2, 1)], "adagrad", device="meta")
    monkeypatch.setattr(torch, "empty_like", lambda x, device: torch.full_like(x, 7, device=device))
    tables.to_empty(device="cpu")
    assert (rows(tables), tables.state[0].tolist()) == ([7, 7], [[0], [0]])


def test_it_trains_where_a_loader_has_left_only_the_parameters_on_meta():
    tables = ones()
    tables.trainable = nn.Parameter(tables.trainable.to("meta"))
    tables(*ROW_0).backward()
    assert rows(tables) == [0.5, 1]


def test_a_hook_on_trainable_is_refused():
    tables = ones()
    hook = tables.trainable.register_hook(lambda grad: grad.clamp(-0.1, 0.1))
    with pytest.raises(StepRefused, match="hooks only on the other parameters"):
        tables(*ROW_0)
    hook.remove()
    tables(*ROW_0).sum().backward()
    assert rows(tables) == [0.5, 1]


def test_an_averaged_model_averages_the_tables_or_refuses():
    tables = ones()
    copies, averages = (torch.optim.swa_utils.AveragedModel(tables, use_buffers=x) for x in (False, True))
    for _ in range(2):
        tables(*ROW_0).sum().backward()
        averages.update_parameters(tables)
        with pytest.raises(StepRefused, match="use_buffers=True"):
            copies.update_parameters(tables)
    assert (rows(copies.module), rows(averages.module)) == ([1, 1], [0.25, 1])
    copies.update_parameters(tables.requires_grad_(False))
    assert rows(copies.module) == [0, 1]
