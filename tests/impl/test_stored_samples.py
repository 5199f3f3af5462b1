"""What earlier releases saved opens whole, and goes on as it did there. Never rewrite a file in data/.

A pickle names each class by its module, so these tests fail if one of those classes moves.
"""

import functools
import json
import shutil
from pathlib import Path

import pytest
import torch

from truestep.impl import optim
from truestep.impl.embedding import TableBatchedEmbedding
from truestep.impl.training import Loop, MetricLog, PhaseTracker

DATA = Path(__file__).with_name("data")
OPTIMIZER_STATES = {
    name: (path.stem.removeprefix("optimizer-states-"), state)
    for path in sorted(DATA.glob("optimizer-states-*.pt"))
    for name, state in torch.load(path, weights_only=True).items()
}
"""Each with the ending of its file's name."""


def unpickled(name, ending="0.1"):
    return torch.load(DATA / f"pickled-{name}-{ending}.pt", weights_only=False)


shared = functools.cache(unpickled)
"""Each sample in it is used by one test."""


def tensors_of(optimizer):
    (weight,) = optimizer.param_groups[0]["params"]
    return {key: torch.as_tensor(x) for key, x in {"param": weight, **optimizer.state[weight]}.items()}


def as_lists(tensors):
    return {key: x.tolist() for key, x in tensors.items()}


def assert_values(actual, lists, *, exact):
    """Only the fused kernels give the same bits on every CPU."""
    expected = {key: torch.tensor(x, dtype=actual[key].dtype) for key, x in lists.items()}
    torch.testing.assert_close(dict(actual), expected, **({"rtol": 0, "atol": 0} if exact else {}))


def test_every_optimizer_has_a_sample():
    classes = {name for name in optim.__all__ if hasattr(getattr(optim, name), "backend")}
    assert {name.split("-")[0] for name in OPTIMIZER_STATES} == classes | {"Averaged"}


@pytest.mark.parametrize("name", OPTIMIZER_STATES)
def test_a_pickled_optimizer_and_its_state_dict(name):
    """Both were saved after two steps. "later" has the values after two more."""
    if "triton" in name:
        pytest.importorskip("triton")
    ending, state_dict = OPTIMIZER_STATES[name]
    sample = shared("optimizers", ending)[name]
    pickled = sample["optimizer"]
    flags = {"triton": True} if "triton" in name else {}
    loaded = type(pickled)([tensors_of(pickled)["param"].clone()], **flags)
    loaded.load_state_dict(state_dict)
    for optimizer in (pickled, loaded):
        assert optimizer.backend().name == sample["backend"]
        assert as_lists(tensors_of(optimizer)) == sample["saved"]
        (weight,) = optimizer.param_groups[0]["params"]
        for grad in torch.tensor(sample["grads"], dtype=weight.dtype):
            weight.grad = grad.relu().to_sparse() if isinstance(optimizer, optim.SparseAdam) else grad
            optimizer.step()
        assert_values(tensors_of(optimizer), sample["later"], exact="fused" in sample["backend"])


@pytest.mark.parametrize("backend_name", ["fused-cpu", "reference"])
@pytest.mark.parametrize("rule", ["sgd", "adagrad", "rowwise_adagrad"])
def test_a_pickled_embedding_and_its_state_dict(rule, backend_name):
    """Both were saved after two updates. "later" has the values after a third."""
    sample = shared("embeddings")[f"{rule}-{backend_name}"]
    loaded = TableBatchedEmbedding(**sample["arguments"])
    loaded.load_state_dict(sample["state_dict"])
    for module in (sample["module"], loaded):
        assert (module.backend, as_lists(module.state_dict())) == (backend_name, sample["saved"])
        output = module(torch.tensor([1, 1, 2, 0, 3, 3]), torch.tensor([0, 2, 3, 3, 6]))
        output.backward(torch.linspace(-1, 2, output.numel()).view(output.shape).to(output))
        assert_values(module.state_dict(), sample["later"], exact=rule != "rowwise_adagrad")


def finish_the_epoch(tracker, metrics):
    """The samples have losses of 1 and 0.5 on batches of 1 and 3, and then an evaluation."""
    assert tracker.checkpoint_name == "epoch_0_train_step_2_eval_step_1"
    assert metrics.shown == {"loss_step": 0.5}
    with tracker.in_phase("train"):
        with tracker.in_step(torch.zeros(4)):
            metrics.log("loss", 0.25, on_epoch=True, prog_bar=True)
        tracker.end_epoch()
    assert (tracker["train"], tracker["evaluate"]) == ((1, 3, 0), (1, 1, 0))
    assert (metrics.latest["loss_epoch"], metrics.latest["größe"]) == ((1 + 3 * 0.5 + 4 * 0.25) / 8, 3)


def test_the_states_of_a_tracker_and_a_metric_log_with_their_rows(tmp_path):
    saved = json.loads((DATA / "tracking-1.json").read_text())
    path = shutil.copy(DATA / "tracking-1.csv", tmp_path / "metrics.csv")
    metrics = MetricLog(tracker := PhaseTracker(), path, every_n_steps=1)
    tracker.load_state_dict(saved["tracker"])
    metrics.load_state_dict(saved["metrics"])
    added = {"format": 2, "steps_behind": 0, "unwritten": []}
    added["metrics"] = [[*x, 1, 0] for x in saved["metrics"]["metrics"]]
    assert (tracker.state_dict(), metrics.state_dict()) == (saved["tracker"], saved["metrics"] | added)
    finish_the_epoch(tracker, metrics)
    assert path.read_text(encoding="utf-8").splitlines() == [
        "epoch,größe,loss_epoch,loss_step,step",
        "0,,,1.0,0",
        "0,,,0.5,1",
        "0,2.0,,,1",
        "0,,,0.25,2",
        "0,3.0,0.4375,,2",
    ]


def test_a_pickled_tracker_metric_log_and_module():
    sample = unpickled("training")
    finish_the_epoch(sample["tracker"], sample["metrics"])
    assert sample["module"].weight == 0.25
    Loop(sample["module"]).train(torch.tensor([3.0]), max_epochs=1)
    assert sample["module"].weight == -0.5


def test_a_pickled_export_of_a_program():
    """It is the sum of 3x², and its gradient."""
    assert [x.tolist() for x in unpickled("training")["export"](torch.tensor([1.0, 2.0]))] == [15, [6, 12]]
