"""Under real Lightning: the callback, truestep's optimizers, and the loop's likeness on new settings."""

import csv
from pathlib import Path

import pytest
import torch
from torch import nn

from truestep.impl import optim
from truestep.verify.replay import lightning as replay
from truestep.verify.replay.recorded import parse

pl = pytest.importorskip("lightning.pytorch")
pytestmark = pytest.mark.filterwarnings("ignore")

from truestep.impl.training.lightning import PhaseCallback  # noqa: E402

SAMPLES = [torch.full((2, 2), x) for x in (1.0, 2.0, -1.0)]


def loader(batches):
    return torch.utils.data.DataLoader(batches, batch_size=None)


BATCHES = loader(SAMPLES)


def trainer(folder, *callbacks, **settings):
    quiet = dict.fromkeys(("logger", "enable_progress_bar", "enable_model_summary"), False)
    saves = any(isinstance(x, pl.callbacks.ModelCheckpoint) for x in callbacks)
    settings = quiet | {"enable_checkpointing": saves} | settings
    return pl.Trainer(accelerator="cpu", default_root_dir=folder, callbacks=list(callbacks), **settings)


class Pair(pl.LightningModule):
    def __init__(self, library=torch.optim, manual=True, **flags):
        super().__init__()
        torch.manual_seed(0)
        self.net = nn.Sequential(nn.Linear(2, 3), nn.Tanh(), nn.Linear(3, 1))
        self.automatic_optimization, self.library, self.flags = not manual, library, flags

    def configure_optimizers(self):
        first = self.library.AdamW(self.net[0].parameters(), 0.1, **self.flags)
        second = self.library.SGD(self.net[2].parameters(), 0.1, 0.9, **self.flags)
        return first if self.automatic_optimization else [first, second]

    def training_step(self, batch, batch_idx):
        if self.automatic_optimization:
            return self.validation_step(batch)
        for optimizer in self.optimizers():
            with self.toggled_optimizer(optimizer):
                optimizer.zero_grad()
                self.manual_backward(self.validation_step(batch))
                optimizer.step()
        return None

    def validation_step(self, batch):
        return (self.net(batch) - 1).square().mean()

    test_step = predict_step = validation_step


@pytest.mark.parametrize("flags", [{"foreach": False}, {"foreach": True}, {"fused": True}], ids=str)
def test_the_optimizers_train_and_resume_under_manual_optimization(flags, tmp_path):
    trainer(tmp_path, max_epochs=4).fit(theirs := Pair(), BATCHES)
    (first := trainer(tmp_path, max_epochs=2)).fit(Pair(optim, **flags), BATCHES)
    first.save_checkpoint(tmp_path / "half.ckpt")
    trainer(tmp_path, max_epochs=4).fit(
        ours := Pair(optim, **flags), BATCHES, ckpt_path=tmp_path / "half.ckpt"
    )
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())
    assert ours.validation_step(SAMPLES[0]) < Pair().validation_step(SAMPLES[0]) / 2


@pytest.mark.parametrize("manual", [True, False])
def test_the_callback_counts_and_times_every_entry_point(manual, tmp_path):
    fitting = trainer(tmp_path, callback := PhaseCallback(), max_epochs=2, val_check_interval=2)
    fitting.fit(module := Pair(manual=manual), BATCHES, loader(SAMPLES[:2]))
    tracker = callback.tracker
    assert (tracker.checkpoint_name, tracker.active_phase) == ("epoch_2_train_step_6_eval_step_4", None)
    assert tracker.optimizer_steps == fitting.global_step == (12 if manual else 6)
    assert all(tracker.timings()["train"].values())
    assert [key for key, x in tracker.timings()["evaluate"].items() if not x] == ["backward", "optimizer"]
    fitting.test(module, BATCHES)
    assert tracker.checkpoint_name == "epoch_3_eval_step_7"
    fitting.predict(module, BATCHES)
    assert tracker.checkpoint_name == "epoch_1_predict_step_3"


@pytest.mark.parametrize(
    "when",
    [{}, {"save_on_train_epoch_end": False}, {"every_n_train_steps": 4}, {"every_n_train_steps": 6}],
    ids=str,
)
def test_the_callback_resumes_from_lightnings_checkpoints(when, tmp_path):
    saving = pl.callbacks.ModelCheckpoint(tmp_path, **when)
    trainer(tmp_path, PhaseCallback(), saving, max_epochs=1).fit(Pair(), BATCHES, BATCHES)
    seen = []

    class Watching(pl.Callback):
        def on_train_batch_start(self, trainer, module, batch, batch_idx):
            theirs = (trainer.current_epoch, trainer.fit_loop.epoch_loop.total_batch_idx, batch_idx)
            seen.append((tuple(callback.tracker["train"]), theirs))

    second = trainer(tmp_path, callback := PhaseCallback(), Watching(), max_epochs=3)
    second.fit(Pair(), BATCHES, BATCHES, ckpt_path=saving.best_model_path)
    ours, theirs = zip(*seen, strict=True)
    assert ours == theirs
    assert (callback.tracker["train"], callback.tracker.optimizer_steps) == ((3, 9, 0), second.global_step)


def test_a_checkpoint_with_the_callback_of_version_0_1_resumes(tmp_path):
    """It was saved after two epochs."""
    saved = Path(__file__).parents[1] / "data/lightning-0.1.ckpt"
    trainer(tmp_path, max_epochs=3).fit(whole := Pair(optim, fused=True), BATCHES)
    resuming = trainer(tmp_path, callback := PhaseCallback(), max_epochs=3)
    resuming.fit(resumed := Pair(optim, fused=True), BATCHES, ckpt_path=saved)
    torch.testing.assert_close(resumed.state_dict(), whole.state_dict())
    assert (callback.tracker["train"], callback.tracker.optimizer_steps) == ((3, 9, 0), 18)


def test_a_step_that_raises_is_not_counted(tmp_path):
    with pytest.raises(RuntimeError, match="shapes"):
        trainer(tmp_path, callback := PhaseCallback(), max_epochs=1).fit(
            Pair(), loader([*SAMPLES, torch.ones(5)])
        )
    assert (callback.tracker["train"], callback.tracker.active_phase) == ((0, 3, 3), None)


class Regression(pl.LightningModule):
    """The model of the recordings."""

    def __init__(self, config):
        super().__init__()
        self.a, self.b = (nn.Parameter(torch.tensor(config[x], dtype=torch.float64)) for x in ("a0", "b0"))
        self.automatic_optimization, self.config, self.trace = False, config, []

    def configure_optimizers(self):
        return [torch.optim.SGD([self.a], 0.05), torch.optim.Adagrad([self.b], 0.1, eps=1e-10)]

    _loss, _log_all = replay._Regression._loss, replay._Regression._log_all
    validation_step, on_train_epoch_end = (
        replay._Regression.validation_step,
        replay._Regression.on_train_epoch_end,
    )

    def training_step(self, batch, batch_idx):
        before, losses = self.global_step, []
        for optimizer, name in zip(self.optimizers(), "ab", strict=True):
            losses.append(self._loss(batch))
            self.manual_backward(losses[-1])
            if (batch_idx + 1) % self.config[f"step_{name}_every"] == 0:
                optimizer.step()
                optimizer.zero_grad()
        self._log_all(losses, batch_idx)
        counts = {"global_step_before": before, "global_step_after": self.global_step}
        values = {"losses": [x.item() for x in losses], "a": self.a.tolist(), "b": self.b.tolist()}
        self.trace.append({"epoch": self.current_epoch, "batch": batch_idx, **counts, **values})


@pytest.mark.parametrize(
    ("sizes", "interval", "max_steps", "every"),
    [
        ([2, 1, 3, 2, 4], 2, -1, 2),
        ([2, 1, 3, 2, 4], 0.5, 9, 3),
        ([2, 1, 3], None, 6, 1),
        ([2, 1, 3], None, 8, 4),
        ([2, 1, 3, 1], 1, 3, 50),
        ([3], None, -1, 2),
    ],
)
def test_a_run_that_is_recorded_now_replays(sizes, interval, max_steps, every, tmp_path):
    train, val = ([(torch.randn(n, 3).double(), torch.randn(n).double()) for n in x] for x in (sizes, [3, 2]))
    settings = {
        "max_epochs": 3,
        "max_steps": max_steps,
        "log_every_n_steps": every,
        "val_check_interval": interval,
    }
    config = settings | {"optimizers": 2, "lr_a": 0.05, "lr_b": 0.1, "step_a_every": 1, "step_b_every": 2}
    config |= {
        "toggle": False,
        "clip": None,
        "validate": True,
        "sanity_steps": 2,
        "a0": [1, 2, 3],
        "b0": [0.5],
    }
    for key, batches in {"train": train, "val": val}.items():
        config[key] = [{"x": x.tolist(), "y": y.tolist()} for x, y in batches]
    torch.set_default_dtype(torch.float64)
    try:
        theirs = trainer(tmp_path, logger=pl.loggers.CSVLogger(tmp_path, "", ""), **settings)
        theirs.fit(module := Regression(config), *map(loader, (train, val)))
    finally:
        torch.set_default_dtype(torch.float32)
    table = csv.DictReader((tmp_path / "metrics.csv").read_text().splitlines())
    recorded = {
        "csv_rows": [{name: float(x) for name, x in row.items() if x} for row in table],
        "csv_header": table.fieldnames,
        "trace": module.trace,
        "global_step": theirs.global_step,
        "current_epoch": theirs.current_epoch,
        "callback_metrics": {name: x.item() for name, x in theirs.callback_metrics.items()},
    }
    assert replay.replay(parse({"config": config, "upstream": recorded}, replay.Recorded), "cpu") == []
