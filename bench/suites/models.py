"""The models that programs are timed on, for `truestep bench` and for asv."""

import importlib
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn


def _mlp(layers: int, width: int) -> nn.Sequential:
    return nn.Sequential(*(nn.Sequential(nn.Linear(width, width), nn.ReLU()) for _ in range(layers)))


def _block() -> nn.Sequential:
    return nn.Sequential(nn.TransformerEncoderLayer(256, 4, 1024, 0.0, batch_first=True, norm_first=True))


MODELS: Mapping[str, tuple[Callable[[], nn.Sequential], tuple[int, ...]]] = {
    "MLP": (lambda: _mlp(4, 512), (128, 512)),
    "tiny MLP": (lambda: _mlp(4, 16), (8, 16)),
    "transformer block": (_block, (8, 64, 256)),
    "32-layer MLP": (lambda: _mlp(32, 128), (2048, 128)),
}
"""Each with the shape of its input."""


def example(name: str, device: str = "cpu", seed: int = 0) -> tuple[nn.Sequential, Tensor]:
    make, shape = MODELS[name]
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        return make().to(device), torch.randn(shape).to(device)


def eagerly(model: nn.Sequential, x: Tensor) -> list[Tensor]:
    """The loss and its gradients."""
    loss = model(x).square().mean()
    return [loss, *torch.autograd.grad(loss, list(model.parameters()))]


def as_program(model: nn.Sequential, x: Tensor, checkpoint_every: int = 0) -> Callable[[], Any]:
    """The same from a program with a free batch size."""
    static = importlib.import_module("truestep.impl.static")
    main, startup = static.Program(), static.Program()
    with static.program_guard(main, startup):
        values = [static.data("x", [None, *x.shape[1:]], device=x.device)]
        for layer in model:
            values.append(layer(values[-1]))
        loss = values[-1].square().mean()
        pairs = static.append_backward(
            loss, checkpoints=values[::checkpoint_every] if checkpoint_every else None
        )
    startup.run()
    fetch = [loss, *(grad for _, grad in pairs)]
    return lambda: main.run({"x": x}, fetch)
