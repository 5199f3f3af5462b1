"""Compares the loop with a plain PyTorch loop, and a resumed run with a whole one, bit for bit."""

import contextlib
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from hypothesis import strategies as st
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

from truestep.impl.training import Loop, Module, hooks
from truestep.verify.core.errors import Violation, blaming
from truestep.verify.core.evidence import Evidence

Setup = dict[str, Any]
_EPOCHS = 3


def cases(device: str) -> st.SearchStrategy[Setup]:
    return st.fixed_dictionaries(
        {
            "device": st.just(device),
            "seed": st.integers(0, 1000),
            "samples": st.integers(7, 14),
            "step_every": st.tuples(st.integers(1, 3), st.integers(1, 3)),
            "toggle": st.booleans(),
            "clip": st.sampled_from([None, "norm", "value"]),
            "own_generator": st.booleans(),
            "evaluate_every": st.none() | st.integers(2, 5),
            "saved_at": st.integers(0, 60),
            "killed_after": st.integers(1, 15),
        }
    )


class _Net(Module):
    """Two optimizers share one parameter, and a third parameter is nobody's."""

    def __init__(self, case: Setup) -> None:
        super().__init__()
        torch.manual_seed(case["seed"])
        self.case, self.shared, self.nobodys = case, nn.Parameter(torch.ones(1)), nn.Parameter(torch.ones(1))
        self.first = nn.Sequential(
            nn.Linear(3, 4), nn.InstanceNorm1d(1, track_running_stats=True), nn.Dropout()
        )
        self.second = nn.Linear(4, 1)
        self.to(case["device"])

    def loss(self, batch: list[Tensor]) -> Tensor:
        x, y = (part.to(self.case["device"]) for part in batch)
        return nn.functional.mse_loss(self.second(self.first(x)) * self.shared + self.nobodys, y)

    def configure_optimizers(self) -> Any:
        first = torch.optim.Adam([*self.first.parameters(), self.shared], 0.1)
        second = torch.optim.SGD([*self.second.parameters(), self.shared], 0.05, 0.5)
        return [first, second], [torch.optim.lr_scheduler.ExponentialLR(first, 0.5)]

    def training_step(self, batch: list[Tensor], batch_idx: int) -> None:
        for optimizer, every in zip(self.optimizers(), self.case["step_every"], strict=True):
            with self.toggled_optimizer(optimizer) if self.case["toggle"] else contextlib.nullcontext():
                self.manual_backward(loss := self.loss(batch))
                self.log("loss", loss, on_epoch=True)
                if (batch_idx + 1) % every == 0:
                    if self.case["clip"]:
                        self.clip_gradients(optimizer, 0.3, self.case["clip"])
                    optimizer.step()
                    optimizer.zero_grad()

    def on_train_epoch_end(self) -> None:
        self.lr_schedulers().step()
        self.log("lr", self.lr_schedulers().get_last_lr()[0])

    def validation_step(self, batch: list[Tensor], batch_idx: int) -> None:
        self.log("val", self.loss(batch), on_step=True)


def matches_a_plain_loop(case: Setup, evidence: Evidence) -> None:
    with blaming("the loop"):
        _fit(loop := Loop(_Net(case), progress_bar=False), case)
    _same(evidence, loop.module, _plainly(case), "a plain loop")


def resumes_exactly(case: Setup, evidence: Evidence) -> None:
    """A checkpoint is asked for in any hook, and the run is killed some hooks later."""
    with tempfile.TemporaryDirectory() as name, blaming("the loop"):
        whole, cut, saved = (Path(name, x) for x in ("whole.csv", "cut.csv", "last.pt"))

        def new_loop(path: Path, *callbacks: Any) -> Loop:
            return Loop(
                _Net(case), callbacks=callbacks, metrics_path=path, log_every_n_steps=2, progress_bar=False
            )

        _fit(right := new_loop(whole), case)
        with contextlib.suppress(_Killed):
            _fit(new_loop(cut, _Killer(case, saved)), case)
        resumed = new_loop(cut)
        if saved.exists():
            resumed.load(saved)
        _fit(resumed, case)
        lines = [path.read_text().splitlines() for path in (cut, whole)]
    _same(evidence, resumed.module, right.module, "a run that never stopped")
    counts = [
        (x.tracker.checkpoint_name, x.tracker.optimizer_steps, x.metrics.latest) for x in (resumed, right)
    ]
    for ours, theirs in [counts, *zip([*lines[0], "no row"], [*lines[1], "no row"], strict=False)]:
        if ours != theirs:
            message = f"the resumed run has {ours}, where one that never stopped has {theirs}"
            raise Violation(message, str(theirs), str(ours))


class _Killed(BaseException):
    pass


class _Killer:
    def __init__(self, case: Setup, path: Path) -> None:
        self._case, self._path, self._calls = case, path, 0
        for name in hooks.NAMES:
            setattr(self, name, self._called)

    def _called(self, loop: Loop) -> None:
        if self._calls == self._case["saved_at"]:
            loop.save(self._path)
        if self._calls == self._case["saved_at"] + self._case["killed_after"]:
            raise _Killed
        self._calls += 1


def _loaders(case: Setup) -> Iterator[DataLoader[Any]]:
    generator = torch.Generator().manual_seed(case["seed"])
    for count in (case["samples"], 5):
        x, y = (torch.randn(count, 1, width, generator=generator) for width in (3, 1))
        own = torch.Generator().manual_seed(count) if case["own_generator"] else None
        yield DataLoader(TensorDataset(x, y), 3, shuffle=True, generator=own)


def _fit(loop: Loop, case: Setup) -> None:
    loop.fit(*_loaders(case), max_epochs=_EPOCHS, evaluate_every_n_steps=case["evaluate_every"])


def _plainly(case: Setup) -> nn.Module:
    net, (train, val), steps = _Net(case), _loaders(case), 0
    optimizers, (scheduler,) = net.configure_optimizers()

    @torch.no_grad()
    def evaluate() -> None:
        net.eval()
        for batch in val:
            net.loss(batch)
        net.train()

    for _ in range(_EPOCHS):
        for index, batch in enumerate(train, 1):
            for optimizer, every, other in zip(
                optimizers, case["step_every"], (net.second, net.first), strict=True
            ):
                other.requires_grad_(not case["toggle"])
                net.loss(batch).backward()
                other.requires_grad_(True)
                if index % every == 0:
                    if case["clip"]:
                        getattr(nn.utils, f"clip_grad_{case['clip']}_")(
                            optimizer.param_groups[0]["params"], 0.3
                        )
                    optimizer.step()
                    optimizer.zero_grad()
            steps += 1
            if case["evaluate_every"] and steps % case["evaluate_every"] == 0:
                evaluate()
        scheduler.step()
        evaluate()
    return net


def _same(evidence: Evidence, ours: nn.Module, theirs: nn.Module, reference: str) -> None:
    def values(net: nn.Module) -> dict[str, Any]:
        grads = {f"{name}.grad": x.grad for name, x in net.named_parameters()}
        return {name: None if x is None else x.tolist() for name, x in (net.state_dict() | grads).items()}

    seen = values(ours)
    evidence.moved += seen["shared"] != [1.0]
    for name, right in values(theirs).items():
        evidence.judged += 1
        if seen[name] != right:
            expected, actual = f"{right!r:.100}", f"{name} is {seen[name]!r:.100}"
            raise Violation(f"{actual}, where {reference} has {expected}", expected, actual)
