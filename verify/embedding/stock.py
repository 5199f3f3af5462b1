"""The same operator from stock PyTorch: a reference for the check, and a baseline for the benchmarks."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn


class StockTorch(nn.Module):
    """Sparse `nn.EmbeddingBag`s, each stepped by `torch.optim` as soon as its gradient is whole."""

    def __init__(
        self,
        tables: Sequence[tuple[int, int]],
        optimizer: str,
        lr: float,
        eps: float = 1e-8,
        pooling: str = "sum",
        feature_table_map: Sequence[int] | None = None,
        max_gradient: float | None = None,
        dtype: torch.dtype = torch.float32,
        device: str = "cpu",
    ) -> None:
        super().__init__()
        if optimizer not in ("sgd", "adagrad"):
            raise NotImplementedError(f"torch.optim has no {optimizer}.")
        self._features, self._pooling = feature_table_map or range(len(tables)), pooling
        self._limit, mode = max_gradient, "mean" if pooling == "mean" else "sum"
        zeros = (torch.zeros(shape, dtype=dtype, device=device) for shape in tables)
        self._bags = [nn.EmbeddingBag.from_pretrained(x, False, mode=mode, sparse=True) for x in zeros]
        self.weights, self.state = [bag.weight for bag in self._bags], []
        for weight in self.weights:
            stepper: Any = torch.optim.SGD([weight], lr)
            if optimizer == "adagrad":
                stepper = torch.optim.Adagrad([weight], lr, eps=eps)
                self.state.append(stepper.state[weight]["sum"])
            weight.register_post_accumulate_grad_hook(functools.partial(_step, stepper))

    def forward(self, indices: Tensor, offsets: Tensor, per_sample_weights: Tensor | None = None) -> Tensor:
        size, outputs = (len(offsets) - 1) // len(self._features), []
        for feature, table in enumerate(self._features):
            bounds = offsets[feature * size : (feature + 1) * size + 1]
            span = slice(int(bounds[0]), int(bounds[-1]))
            starts = bounds[:-1] - bounds[0]
            if self._pooling == "none":
                starts = torch.arange(span.stop - span.start).to(bounds)
            weights = None if per_sample_weights is None else per_sample_weights[span]
            outputs.append(self._bags[table](indices[span], starts, weights))
        output = torch.cat(outputs, dim=0 if self._pooling == "none" else 1)
        if limit := self._limit:
            output.register_hook(lambda grad: grad.clamp(-limit, limit))
        return output


def _step(optimizer: torch.optim.Optimizer, weight: Tensor) -> None:
    assert weight.grad is not None
    weight.grad = weight.grad.coalesce()  # Adagrad would do this itself. SGD would step once per occurrence.
    with torch.sparse.check_sparse_tensor_invariants(False):
        optimizer.step()
    weight.grad = None
