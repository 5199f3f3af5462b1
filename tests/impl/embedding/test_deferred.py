"""The deferred mode. test_against_torch.py has its loops, and these tests the rest of an optimizer's ways."""

import copy
import io
import pickle

import pytest
import torch
from embedding_twins import EPS, LR, assert_alike, batch, optimizer_of_tables, twins
from torch import nn, tensor

from truestep.bench.measure import footprint
from truestep.impl import training
from truestep.impl.embedding import EmbeddingOptimizer, TableBatchedEmbedding
from truestep.impl.errors import StepRefused

ROW_1 = tensor([1]), tensor([0, 1])


def ones(rule="sgd", **options):
    tables = TableBatchedEmbedding([(3, 2)], rule, lr=0.1, **options)
    tables.weights[0].fill_(1)
    return tables


def rows(tables):
    return pytest.approx(tables.weights[0][:, 0].tolist())


@pytest.mark.parametrize(
    ("rule", "scale", "right"), [("sgd", 1024, 0.9), ("sgd", 65536, 1), ("adagrad", 65536, 1)]
)
def test_under_a_scaler_it_unscales_or_skips(rule, scale, right):
    tables, dense = ones(rule), nn.Linear(2, 1, bias=False)
    nn.init.ones_(dense.weight)
    model = nn.ModuleList([tables, dense])
    optimizer = EmbeddingOptimizer(model, torch.optim.SGD(model.parameters(), 0.1))
    scaler = torch.amp.GradScaler("cpu", init_scale=scale)
    with torch.autocast("cpu", torch.float16):
        loss = dense(tables(*ROW_1)).float().sum()
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    assert rows(tables) == [1, right, 1]
    assert dense.weight[0, 0].item() == pytest.approx(right)


@pytest.mark.parametrize("pooling", ["mean", "none"])
def test_its_step_has_the_bits_of_the_step_in_backward(make, pooling):
    options = {"weight_decay": 0.1, "max_norm": 0.02, "max_gradient": 0.5, "dtype": torch.bfloat16}
    plain = make([(5, 3), (7, 3)], "rowwise_adagrad", pooling=pooling, bad_indices="skip", **options)
    optimizer = EmbeddingOptimizer(deferred := copy.deepcopy(plain))
    for tables in (plain, deferred):
        output = tables(tensor([1, 1, 4, 9, 0, 6, 6]), tensor([0, 2, 4, 4, 7]))
        output.backward(torch.linspace(-1, 2, output.numel()).view(output.shape).to(output))
    optimizer.step()
    torch.testing.assert_close(deferred.state_dict(), plain.state_dict(), rtol=0, atol=0)


def test_its_memory_does_not_grow_with_the_table():
    def peak(rows):
        optimizer = EmbeddingOptimizer(tables := TableBatchedEmbedding([(rows, 7)], "adagrad"))

        def step():
            for _ in range(2):
                tables(torch.arange(64), torch.arange(0, 65, 4)).sum().backward()
            nn.utils.clip_grad_norm_(tables.parameters(), 1)
            optimizer.step()
            optimizer.zero_grad()

        return footprint.measure(step, "cpu").peak_extra_bytes

    assert 0 < peak(64) == peak(100_000)


def test_one_optimizer_schedules_and_resumes_the_whole_model():
    def train(model, optimizer, scheduler, seeds):
        for seed in seeds:
            optimizer.zero_grad()
            optimizer.step(lambda seed=seed: model(batch(seed)).backward())
            scheduler.step()

    def start(model, wrapped=True):
        optimizer = torch.optim.Adagrad(model.named_parameters(), LR, eps=EPS)
        optimizer = EmbeddingOptimizer(model, optimizer) if wrapped else optimizer
        return model, optimizer, torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 5)

    ours, theirs = twins()
    train(*start(theirs, wrapped=False), range(4))
    train(*(old := start(ours)), range(2))
    torch.save([x.state_dict() for x in old[1:]], file := io.BytesIO())
    # Only the weights come from the model, as with nn.EmbeddingBag.
    new = start(twins()[0])
    new[0].load_state_dict({key: x for key, x in ours.state_dict().items() if "sum" not in key}, strict=False)
    for owner, saved in zip(new[1:], torch.load(io.BytesIO(file.getvalue())), strict=True):
        owner.load_state_dict(saved)
    train(*new, range(2, 4))
    assert_alike(new[0], theirs)


def test_the_group_holds_the_options():
    tables = ones()
    saved, optimizer = copy.deepcopy(tables.state_dict()), EmbeddingOptimizer(tables, lr=0.3)
    (group,) = optimizer.param_groups
    assert tables.lr == 0.3
    tables.lr, group["weight_decay"] = 0.2, 1.0
    tables.load_state_dict(saved)
    assert (group["lr"], tables.lr) == (0.2, 0.2)
    tables(*ROW_1).sum().backward()
    optimizer.step()
    assert rows(tables) == [1, 0.6, 1]
    tables.deferred, tables.lr = False, 0.1
    tables(*ROW_1).sum().backward()
    assert rows(tables) == [1, 0.5, 1]
    with pytest.raises(StepRefused, match="left the deferred mode"):
        optimizer.step()


def test_the_models_checkpoint_does_not_carry_a_schedules_rate_into_a_new_optimizer():
    optimizer = EmbeddingOptimizer(tables := ones())
    torch.optim.lr_scheduler.ConstantLR(optimizer, 0.5)
    optimizer.step(lambda: tables(*ROW_1).sum().backward())
    (new := ones()).load_state_dict(tables.state_dict())
    EmbeddingOptimizer(new).step(lambda: new(*ROW_1).sum().backward())
    assert rows(new) == [1, 1 - 0.05 - 0.1, 1]


def test_its_state_and_groups_are_those_of_the_modules_and_of_dense():
    model = twins()[0]
    optimizer = EmbeddingOptimizer(model, dense := torch.optim.Adam([model.head]))
    optimizer.add_param_group({"params": [model.gain, model.tables.trainable]})
    dense.load_state_dict(dense.state_dict())
    optimizer.param_groups[1]["lr"] = 0.5
    optimizer.step(lambda: model(batch(1)).backward())
    assert model.gain.item() == pytest.approx(1 - 0.5 * model.gain.grad.sign().item())
    assert optimizer.state[model.tables.trainable]["sum_2"] is model.tables.state[2]
    assert (len(optimizer.state), model.tables.state[2].any()) == (3, True)
    optimizer.state = {model.head: optimizer.state[model.head]}
    assert (len(dense.state), model.tables.state[2].any()) == (1, False)
    optimizer.state.clear()
    assert not dense.state


def test_a_checkpoint_keeps_the_precision_of_the_sums_or_loads_nothing():
    old, new, other = (ones(rule, dtype=torch.half) for rule in ("adagrad", "adagrad", "rowwise_adagrad"))
    old.state[0].fill_(1e-20)
    saved = EmbeddingOptimizer(old, lr=0.7).state_dict()
    EmbeddingOptimizer(new).load_state_dict(saved)
    assert torch.equal(new.state[0], old.state[0])
    with pytest.raises(ValueError, match="does not fit"):
        EmbeddingOptimizer(other).load_state_dict(saved)
    assert (new.lr, other.lr) == (0.7, 0.1)


@pytest.mark.parametrize(
    "clear",
    [
        lambda tables, optimizer: tables.zero_grad(set_to_none=False),
        lambda tables, optimizer: optimizer.zero_grad(set_to_none=False),
        lambda tables, optimizer: tables.trainable.grad.data.zero_(),
        lambda tables, optimizer: setattr(tables.trainable, "grad", torch.zeros_like(tables.trainable)),
    ],
)
def test_a_cleared_gradient_forgets_its_rows(clear):
    optimizer = EmbeddingOptimizer(tables := ones(weight_decay=1.0))
    tables(*ROW_1).sum().backward()
    clear(tables, optimizer)
    tables(tensor([2]), tensor([0, 1])).mul(0).sum().backward()
    optimizer.step()
    assert rows(tables) == [1, 1, 0.9]


def test_a_gradient_can_be_put_aside_but_not_mixed_with_one_of_other_rows():
    optimizer = EmbeddingOptimizer(tables := ones())
    tables(*ROW_1).sum().backward()
    aside = copy.deepcopy(tables.trainable.grad)
    optimizer.zero_grad()
    tables(tensor([2]), tensor([0, 1])).sum().backward()
    with pytest.raises(StepRefused, match="different rows"):
        tables.trainable.grad += aside
    with pytest.raises(StepRefused, match="only the rows that backward found"):
        tables.trainable.grad = torch.zeros(3, 2)
    tables.trainable.grad = aside
    tables.trainable.grad /= 2
    optimizer.step()
    assert rows(tables) == [1, 0.95, 1]


def test_a_gradient_survives_a_cast_and_a_copy_has_none():
    optimizer = EmbeddingOptimizer(tables := ones())
    tables(*ROW_1).sum().backward()
    for duplicate in (copy.deepcopy(tables), pickle.loads(pickle.dumps(tables))):
        assert (duplicate.deferred, duplicate.trainable.grad) == (True, None)
    tables.double()
    optimizer.step()
    assert rows(tables) == [1, 0.9, 1]


@pytest.mark.deep
@pytest.mark.filterwarnings("ignore")
def test_a_whole_training_step_can_be_compiled():
    ours, theirs = twins("sgd")
    for model in (ours, theirs):
        optimizer, scaler = optimizer_of_tables(model, "sgd"), torch.amp.GradScaler("cpu")

        def step(inputs, model=model, optimizer=optimizer, scaler=scaler):
            model.zero_grad()
            scaler.scale(model(inputs)).backward()
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(model.tables.parameters(), 0.5)
            scaler.step(optimizer)
            scaler.update()

        for seed in range(3):
            (torch.compile(step, backend="aot_eager") if model is ours else step)(batch(seed))
    assert_alike(ours, theirs)


def test_a_gradient_that_is_not_finite_stops_the_whole_step():
    ours, theirs = twins()
    optimizer = EmbeddingOptimizer(ours, torch.optim.SGD(ours.parameters()))
    (ours(batch(1)) * torch.nan).backward()
    with pytest.raises(StepRefused, match="infinity or a NaN"):
        optimizer.step()
    optimizer.zero_grad()
    assert_alike(ours, theirs)


def test_another_optimizer_that_holds_the_gradient_is_refused():
    model = twins()[0]
    optimizer_of_tables(model)
    model(batch(1)).backward()
    with pytest.raises(StepRefused, match=r"EmbeddingOptimizer\(model, optimizer\)"):
        torch.optim.SGD(model.parameters(), 1).step()
    assert model.gain == 1


def test_max_gradient_under_a_scaler_is_refused():
    EmbeddingOptimizer(tables := ones(max_gradient=1.0))
    with pytest.raises(StepRefused, match="clip_grad_value_"):
        torch.amp.GradScaler("cpu").scale(tables(*ROW_1).sum()).backward()
    assert tables.trainable.grad is None


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (lambda tables: [tables.parameters()], "not its parameters"),
        (lambda tables: [nn.ReLU()], "ReLU has no TableBatchedEmbedding"),
        (lambda tables: [tables, 0.1], "dense must be the optimizer"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        EmbeddingOptimizer(*arguments(tables := ones()))
    assert not tables.deferred


class Accumulating(training.Module):
    def __init__(self):
        super().__init__()
        self.model = twins()[0]

    def configure_optimizers(self):
        return EmbeddingOptimizer(self, torch.optim.SGD(self.parameters(), LR))

    def training_step(self, inputs, batch_idx):
        if batch_idx % 2 == 0:
            self.optimizers().zero_grad()
        self.manual_backward(self.model(inputs))
        if batch_idx % 2:
            self.optimizers().step()


@pytest.mark.parametrize("stop", [1, 2])
def test_a_loop_saves_and_resumes_with_a_gradient_of_the_tables(stop, tmp_path):
    batches, path = [batch(seed) for seed in range(4)], tmp_path / "last.pt"
    whole = training.Loop(Accumulating(), callbacks=[training.Checkpoint(path, every_n_steps=stop)])
    first, resumed = training.Loop(Accumulating()), training.Loop(Accumulating())
    whole.train(batches, max_epochs=1)
    first.module.on_train_step_end = lambda: first.tracker.step == stop and first.save(path)
    first.train(batches, max_epochs=1)
    resumed.load(path)
    assert resumed.tracker["train"].steps == stop
    resumed.train(batches, max_epochs=1)
    torch.testing.assert_close(resumed.module.state_dict(), whole.module.state_dict(), rtol=0, atol=0)
