import copy
import io
import json
import shutil
import signal
from pathlib import Path

import pytest
import torch
from rich.console import Console
from torch import nn

from truestep.impl.training import Checkpoint, Loop, Module
from truestep.impl.training import loop as loop_module

HERE = Path(__file__).parent
BATCHES = [torch.full((size, 1), float(size)) for size in (1, 2, 3)]


class Line(Module):
    def __init__(self):
        super().__init__()
        self.w, self.frozen = nn.Parameter(torch.ones(1)), nn.Dropout().eval()
        self.seen = []

    def configure_optimizers(self):
        return torch.optim.SGD([self.w], 0.125, momentum=0.5)

    def training_step(self, batch, batch_idx):
        self.seen.append((batch_idx, len(batch)))
        self.manual_backward(loss := (self.w * batch).mean())
        self.log("loss", loss, on_epoch=True, prog_bar=True)
        if batch_idx != 1:
            self.optimizers().step()
            self.optimizers().zero_grad()

    def validation_step(self, batch, batch_idx):
        self.log("size", len(batch))

    def predict_step(self, batch, batch_idx):
        return self.w * len(batch)


class Hook:
    def __init__(self, **hooks):
        vars(self).update(hooks)


def new_loop(folder, *callbacks):
    return Loop(Line(), callbacks=callbacks, metrics_path=folder / "metrics.csv", log_every_n_steps=1)


def test_each_hook_logs_by_lightnings_defaults():
    recorded = json.loads((HERE.parents[1] / "data/recordings/lightning_manual.json").read_text())
    found, right = {}, {}

    def attempt(name, loop):
        try:
            loop.metrics.log(name, 1.0)
        except RuntimeError:
            found[name] = "MisconfigurationException"
            return
        flags = next(x[3] for x in loop.metrics.state_dict()["metrics"] if x[2] == name)
        found[name] = {"on_step": flags[0], "on_epoch": flags[1], "on_step_true": "ok"}
        try:
            loop.metrics.log(f"{name} forced", 1.0, on_step=True)
        except ValueError:
            found[name]["on_step_true"] = "MisconfigurationException"

    for name, defaults in recorded["log_defaults"].items():
        if name.startswith(("on_train", "on_validation")):
            right[name.replace("validation", "eval").replace("batch", "step")] = defaults
    hooks = {name: lambda loop, name=name: attempt(name, loop) for name in right}
    Loop(Line(), callbacks=[Hook(**hooks)]).fit(BATCHES, BATCHES, max_epochs=1)
    assert (found, len(found)) == (right, 10)


def test_evaluation_restores_each_parts_mode_and_keeps_accumulated_gradients():
    modes = []

    def note(loop):
        module = loop.module
        modes.append(
            (module.training, module.frozen.training, torch.is_grad_enabled(), module.w.grad is None)
        )

    loop = Loop(Line(), callbacks=[Hook(on_train_step_start=note, on_eval_start=note)])
    loop.fit(BATCHES, BATCHES, max_epochs=1, evaluate_every_n_steps=2, evaluate_every_n_epochs=None)
    assert modes[2:] == [(False, False, False, False), (True, False, True, False)]


def test_evaluate_and_predict_return_their_results():
    loop = Loop(Line())
    assert loop.evaluate(BATCHES) == {"size": 14 / 6}
    assert loop.evaluate([]) == {}
    assert [(x.item(), x.requires_grad) for x in loop.predict(BATCHES[:2])] == [(1, False), (2, False)]
    with pytest.raises(RuntimeError, match="predicted already"):
        loop.predict(BATCHES)


def test_an_evaluation_that_was_cut_short_does_not_leak_into_another():
    def failing():
        yield BATCHES[0]
        raise KeyboardInterrupt

    loop = Loop(Line())
    with pytest.raises(KeyboardInterrupt):
        loop.evaluate(failing())
    assert loop.evaluate(BATCHES[1:]) == {"size": 13 / 5}


def test_epoch_hooks_see_the_epochs_values_and_a_copy_is_in_no_loop():
    seen = []
    hook = Hook(
        on_eval_epoch_end=lambda loop: seen.extend([loop.metrics.latest["size"], copy.deepcopy(loop.module)])
    )
    Loop(Line(), callbacks=[hook]).evaluate(BATCHES[:1])
    assert seen[0] == 1
    with pytest.raises(RuntimeError, match="in no loop"):
        seen[1].log("x", 1)


def test_a_loader_with_a_state_goes_on_by_itself(tmp_path):
    class Stream:
        at, fetched = 0, 0

        def __iter__(self):
            while self.at < 3:
                self.at, self.fetched = self.at + 1, self.fetched + 1
                yield BATCHES[self.at - 1]

        def state_dict(self):
            return {"at": self.at}

        def load_state_dict(self, state):
            self.at = state["at"]

    saving = Hook(on_train_step_end=lambda loop: loop.tracker.step == 2 and loop.save(tmp_path / "two.pt"))
    new_loop(tmp_path, saving).train(Stream(), max_epochs=1)
    (loop := new_loop(tmp_path)).load(tmp_path / "two.pt")
    loop.train(stream := Stream(), max_epochs=1)
    assert (loop.module.seen, stream.fetched) == ([(2, 3)], 1)


def test_a_checkpoint_of_format_1_resumes(tmp_path):
    """It was saved in the second epoch's first evaluation, with a gradient pending. Never write it again."""
    shutil.copy(HERE.parent / "data/loop-1.csv", tmp_path / "metrics.csv")
    resumed, whole = new_loop(tmp_path), new_loop(tmp_path / "whole")
    resumed.load(HERE.parent / "data/loop-1.pt")
    assert resumed.tracker.checkpoint_name == "epoch_1_train_step_5_eval_step_4"
    for loop in (resumed, whole):
        loop.fit(BATCHES, BATCHES, max_epochs=3, evaluate_every_n_steps=5)
    assert resumed.module.w == whole.module.w
    assert (tmp_path / "metrics.csv").read_text() == (tmp_path / "whole/metrics.csv").read_text()


@pytest.mark.parametrize("where", ["row", "new column", "checkpoint"])
def test_after_a_kill_the_files_are_whole_and_a_resume_gives_the_same_rows(where, forked, tmp_path):
    assert forked(HERE / "killed.py", ["cut", where]) == [-signal.SIGKILL]
    lines = (tmp_path / "cut/metrics.csv").read_text().splitlines()
    assert {line.count(",") for line in lines} == {lines[0].count(",")}
    assert len(lines) > 5
    assert forked(HERE / "killed.py", ["cut", "nowhere"]) == [0]
    assert (tmp_path / "cut/metrics.csv").read_text() == (tmp_path / "whole/metrics.csv").read_text()


def flip_a_bit(path):
    data = path.read_bytes()
    at = data.index(torch.get_rng_state().numpy().tobytes()[24:64])
    path.write_bytes(data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :])


@pytest.mark.parametrize(
    ("damage", "said"),
    [
        (lambda path: path.write_bytes(path.read_bytes()[:-50]), "is damaged"),
        (lambda path: path.write_bytes(path.read_bytes().replace(b"data.pkl", b"\xffata.pkl")), "is damaged"),
        (flip_a_bit, "fails its checksum"),
        (lambda path: torch.save({"weight": 1}, path), "not a checkpoint of a Loop"),
        (lambda path: torch.save(torch.load(path) | {"format": 3}, path), "Upgrade"),
        (lambda path: torch.save(torch.load(path) | {"optimizers": []}, path), "state of 0 optimizers"),
        (lambda path: torch.save(torch.load(path) | {"ranks": [{}, {}]}, path), "saved by 2 ranks"),
        (lambda path: path.with_name("metrics.csv").write_text("mine"), "does not begin with"),
    ],
)
def test_a_checkpoint_that_does_not_fit_changes_nothing(damage, said, tmp_path):
    new_loop(tmp_path, Checkpoint(path := tmp_path / "last.pt")).train(BATCHES, max_epochs=1)
    damage(path)
    with pytest.raises(ValueError, match=said):
        (loop := new_loop(tmp_path)).load(path)
    assert (loop.module.w, loop.tracker["train"], loop.optimizers[0].state) == (1, (0, 0, 0), {})


@pytest.mark.parametrize(
    ("misuse", "said"),
    [
        (lambda: Loop(Line()).train(BATCHES, max_epochs=-1), "max_epochs must be 0 or more, not -1. None"),
        (lambda: Loop(Line()).fit(BATCHES, BATCHES, evaluate_every_n_steps=-2), "evaluate_every_n_steps"),
        (lambda: Loop(Line()).evaluate(BATCHES, max_steps_per_epoch=0.5), "a whole number, not 0.5"),
        (lambda: Loop(Line(), log_every_n_steps=0), "every_n_steps must be 1 or more"),
        (lambda: Loop(Line()).train(iter(BATCHES), max_steps=9), "would never end"),
        (lambda: Loop(Line()).fit(BATCHES, iter(BATCHES), max_epochs=2), "one evaluation would use up"),
        (lambda: Loop(Line()).fit(BATCHES, None), "batches to evaluate on must be iterable"),
        (lambda: Loop(Module()).train(BATCHES), "needs a training_step"),
        (lambda: Loop(nn.Linear(1, 1)), "runs a training.Module"),
        (lambda: Loop(Line(), callbacks=[Hook(on_validation_batch_end=print)]), "mean on_eval_step_end"),
        (lambda: Loop(Line(), callbacks=[Checkpoint]), "call the class"),
        (lambda: Loop(Line(), callbacks=[Hook(state_dict=dict)]), "needs a load_state_dict"),
        (
            lambda: Loop(Line(), callbacks=[Hook(on_eval_end=lambda x: x.evaluate([]))]).evaluate([]),
            "another",
        ),
    ],
)
def test_misuse_is_named(misuse, said):
    with pytest.raises((TypeError, ValueError, RuntimeError), match=said):
        misuse()


def test_the_progress_bar_shows_the_count_and_the_chosen_metrics_as_text(monkeypatch):
    screen = io.StringIO()
    monkeypatch.setattr(
        loop_module, "Console", lambda **_: Console(file=screen, force_terminal=True, width=150)
    )
    hook = Hook(on_train_step_end=lambda loop: loop.module.log("[red]x", 2, prog_bar=True))
    Loop(Line(), callbacks=[hook]).train(BATCHES, max_epochs=1)
    for shown in ("train, epoch 0", "3/3", "loss_step=2.625", "[red]x=2"):
        assert shown in screen.getvalue()


def test_the_module_alone_loads_from_any_run_and_no_row_is_lost(tmp_path):
    (loop := new_loop(tmp_path)).train(BATCHES, max_epochs=1)
    loop.save(path := tmp_path / "best.pt")
    best = loop.module.w.item()
    torch.save(torch.load(path) | {"ranks": [{}, {}], "optimizers": []}, path)
    loop.train(BATCHES, max_epochs=2)
    rows = (tmp_path / "metrics.csv").read_text().splitlines()
    with pytest.raises(ValueError, match="module_only=True"):
        loop.load(path)
    loop.load(path, module_only=True)
    loop.evaluate(BATCHES)
    assert (loop.module.w, loop.tracker["train"]) == (best, (2, 6, 0))
    assert len((tmp_path / "metrics.csv").read_text().splitlines()) == len(rows) + 1


def test_a_module_that_does_not_fit_changes_nothing(tmp_path):
    Loop(Line()).save(path := tmp_path / "last.pt")
    torch.save(torch.load(path) | {"module": {"w": torch.zeros(1), "more": torch.zeros(1)}}, path)
    with pytest.raises(ValueError, match="Cannot load the module"):
        (loop := Loop(Line())).load(path, module_only=True)
    assert loop.module.w == 1


def test_a_scaler_among_the_callbacks_is_in_the_checkpoint(tmp_path):
    saved, resumed = (torch.amp.GradScaler("cpu", init_scale=scale) for scale in (4.0, 8.0))
    Loop(Line(), callbacks=[saved]).save(tmp_path / "last.pt")
    Loop(Line(), callbacks=[resumed]).load(tmp_path / "last.pt")
    assert resumed.get_scale() == 4
    with pytest.raises(TypeError, match="has no hook"):
        Loop(Line(), callbacks=[print])


def test_an_epoch_that_trains_nothing_is_not_silent():
    class Automatic(Line):
        def training_step(self, batch, batch_idx):
            return (self.w * batch).mean()

    with pytest.raises(RuntimeError, match="returns its loss, which trains nothing"):
        Loop(Automatic()).train(BATCHES, max_epochs=1)
    with pytest.warns(UserWarning, match="had no batch"):
        Loop(Line()).train(iter(BATCHES), max_epochs=2)
