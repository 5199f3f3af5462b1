"""Drives one implementation through a case, and keeps what each step did."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

from truestep.verify.bounds import Array
from truestep.verify.core.errors import CannotRun, Violation, blaming
from truestep.verify.core.evidence import flat
from truestep.verify.embedding.case import Case
from truestep.verify.oracle.embedding import Batch, Settings

Build: TypeAlias = Callable[..., Any]
"""Takes the arguments of `TableBatchedEmbedding`, and returns something that is used as one."""


@dataclass(frozen=True)
class Tables:
    weights: list[Array]
    state: list[Array]

    def arrays(self) -> list[Array]:
        return [*self.weights, *self.state]


@dataclass(frozen=True)
class Step:
    settings: Settings
    """With this step's learning rate."""
    batch: Batch
    before: Tables
    output: Array
    gradient: Array
    sample_grad: Array | None
    after: Tables

    @property
    def moved(self) -> bool:
        return not all(map(np.array_equal, self.before.weights, self.after.weights))


class EmbeddingDriver:
    def __init__(self, build: Build, case: Case, device: str) -> None:
        self.case, self.device, self._lr = case, device, case.settings.lr
        with blaming("the constructor", may_decline=True):
            self.module = build(list(case.settings.tables), **case.arguments(device))
        self._check_tables()
        self.fill(case.weights())

    def fill(self, weights: list[Array]) -> None:
        with blaming("setting the weights"), torch.no_grad():
            for table, values in zip(self.module.weights, weights, strict=True):
                table.copy_(torch.from_numpy(values))

    def tables(self) -> Tables:
        return Tables(list(map(_values, self.module.weights)), list(map(_values, self._state())))

    def arguments(self, batch: Batch) -> dict[str, Any]:
        kind = getattr(torch, self.case.index_dtype)
        given: dict[str, Any] = {
            name: torch.tensor(getattr(batch, name), dtype=kind, device=self.device)
            for name in ("indices", "offsets")
        }
        if batch.per_sample_weights is not None:
            real = torch.float64 if self.case.settings.dtype == "float64" else torch.float32
            weights = torch.tensor(
                batch.per_sample_weights, dtype=real, device=self.device, requires_grad=True
            )
            given["per_sample_weights"] = weights
        if batch.feature_requires_grad is not None:
            wanted = torch.tensor(batch.feature_requires_grad, dtype=torch.int32, device=self.device)
            given["feature_requires_grad"] = wanted
        if batch.batch_size_per_feature_per_rank is not None:
            given["batch_size_per_feature_per_rank"] = list(map(list, batch.batch_size_per_feature_per_rank))
        return given

    def call(self, given: dict[str, Any]) -> Tensor:
        options = {name: value for name, value in given.items() if name not in ("indices", "offsets")}
        output: Tensor = self.module(given["indices"], given["offsets"], **options)
        return output

    def step(self, number: int, batch: Batch | None = None, gradient: Array | None = None) -> Step:
        """Raises a Violation if anything changes that should not. It judges no value."""
        case, batch = self.case, batch or self.case.inputs(number)
        if (lr := case.settings.lr * case.lr_factor**number) != self._lr:
            with blaming("setting lr"):
                self.module.lr = self._lr = lr
        before, given = self.tables(), self.arguments(batch)
        with blaming("forward", may_decline=True):
            output = self.call(given)
        if not isinstance(output, Tensor) or output.dtype != getattr(torch, case.settings.output_dtype):
            found = getattr(output, "dtype", type(output).__name__)
            raise Violation(f"the output is {found}, and not {case.settings.output_dtype}")
        if not same_bits(before, self.tables()):
            raise Violation("forward changed a table or its state")
        wanted = case.gradient(number, tuple(output.shape)) if gradient is None else gradient
        grad = torch.tensor(wanted).to(output)
        seen, exact_grad = _values(output), _values(grad)
        with blaming("backward"):
            output.backward(grad)

        intact = self.arguments(batch) | {"the output's gradient": torch.from_numpy(exact_grad).to(grad)}
        for name, tensor in (given | {"the output's gradient": grad}).items():
            if isinstance(tensor, Tensor) and not torch.equal(tensor, intact[name]):
                raise Violation(f"the caller's tensor was rewritten: {name}")
        own = [*self.module.weights, *getattr(self.module, "parameters", list)()]
        if any(tensor.is_leaf and tensor.grad is not None for tensor in own):
            raise Violation("backward left a .grad behind")
        sample_grad = None
        if "per_sample_weights" in given:
            left = given["per_sample_weights"].grad
            sample_grad = np.zeros(len(batch.indices)) if left is None else _values(left)
        return Step(
            replace(case.settings, lr=lr), batch, before, seen, exact_grad, sample_grad, self.tables()
        )

    def _state(self) -> list[Tensor]:
        return [] if self.case.settings.optimizer == "sgd" else list(self.module.state)

    def _check_tables(self) -> None:
        settings = self.case.settings
        for name in ("weights", "state")[: 1 + (settings.optimizer != "sgd")]:
            if not hasattr(self.module, name):
                raise CannotRun(
                    f"{type(self.module).__name__} needs `{name}`, a list with a tensor for each table."
                )
        found = [(tuple(x.shape), str(x.dtype)) for x in self.module.weights]
        if found != [(shape, f"torch.{settings.dtype}") for shape in settings.tables]:
            raise Violation(
                f"the weights are {found}, where {settings.tables} in {settings.dtype} were asked for"
            )
        axes = {"sgd": 0, "rowwise_adagrad": 1, "adagrad": 2}[settings.optimizer]
        shapes = [tuple(x.shape) for x in self._state()]
        if shapes != [shape[:axes] for shape in settings.tables if axes]:
            raise Violation(f"the state of {settings.optimizer} has the shapes {shapes}")
        if any(x.any() for x in self._state()):
            raise Violation("the state does not start at zero")


def same_bits(a: Tables, b: Tables) -> bool:
    return all(np.array_equal(bits(x), bits(y)) for x, y in zip(a.arrays(), b.arrays(), strict=True))


def bits(values: Array) -> Any:
    return values.view(np.int64)


def _values(tensor: Tensor) -> Array:
    return flat(tensor).reshape(tensor.shape)
