"""One experiment as plain data, and the inputs that it stands for."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from truestep.verify.bounds import Array
from truestep.verify.oracle.embedding import Batch, Settings


@dataclass(frozen=True)
class Case:
    settings: Settings
    batch: int | tuple[tuple[int, ...], ...] = 4
    """Bags for each feature, or for each feature and rank."""
    lengths: tuple[int, int] = (1, 3)
    """The shortest and longest bag."""
    hot_rows: int = 0
    """Most indices fall on this many rows. With 0, no row is looked up twice in a step."""
    weighted: bool = False
    feature_requires_grad: tuple[bool, ...] | None = None
    index_dtype: str = "int64"
    scale: float = 1.0
    """The size of the output's gradient."""
    steps: int = 2
    lr_factor: float = 1.0
    """What the learning rate is multiplied by after each step."""
    seed: int = 0

    def arguments(self, device: str) -> dict[str, Any]:
        """For the subject's constructor. An option that is not in use is left out, so it need not exist."""
        found = self.settings
        given: dict[str, Any] = {"optimizer": found.optimizer, "lr": found.lr, "eps": found.eps}
        given["pooling"] = found.pooling
        if found.feature_table_map != tuple(range(len(found.tables))):
            given["feature_table_map"] = list(found.feature_table_map)
        if found.weight_decay:
            given |= {"weight_decay": found.weight_decay, "weight_decay_mode": found.weight_decay_mode}
        given |= {name: x for name in ("max_norm", "max_gradient") if (x := getattr(found, name))}
        if found.dtype != "float32":
            given |= {"dtype": getattr(torch, found.dtype), "stochastic_rounding": found.stochastic_rounding}
        if (found.dtype, found.output_dtype) != ("float32", "float32"):
            given["output_dtype"] = getattr(torch, found.output_dtype)
        return given | ({} if device == "cpu" else {"device": device})

    def weights(self) -> list[Array]:
        """Rows whose sizes span three decades, so that a limit on the norm cuts some and not others."""
        random = np.random.default_rng([self.seed, 0])
        return [
            random.standard_normal(shape) * 10 ** random.uniform(-2.5, 0.5, (shape[0], 1))
            for shape in self.settings.tables
        ]

    def inputs(self, step: int) -> Batch:
        random, found = np.random.default_rng([self.seed, 1, step]), self.settings
        variable = None if isinstance(self.batch, int) else self.batch
        unused = [
            list(_edges_first(random, rows, self.lengths[1] * self._bags())) for rows, _ in found.tables
        ]
        hot = [rows[: self.hot_rows] for rows in unused]
        bags = []
        for feature, table in enumerate(found.feature_table_map):
            count = self.batch if isinstance(self.batch, int) else sum(self.batch[feature])
            lengths = random.integers(self.lengths[0], self.lengths[1] + 1, count)
            lengths[random.integers(max(count, 1)) :][:1] = self.lengths[
                0
            ]  # So that an empty bag is certain.
            for length in lengths:
                if self.hot_rows and length:
                    anywhere = random.integers(found.tables[table][0], size=length)
                    bags.append(
                        np.where(random.random(length) < 0.8, random.choice(hot[table], length), anywhere)
                    )
                else:
                    bags.append(np.array(unused[table][:length], np.int64))
                    del unused[table][:length]
        indices = np.concatenate([np.empty(0, np.int64), *bags])
        weights = _with_zeros(random, random.standard_normal(len(indices))).astype(np.float32).astype(float)
        offsets = np.cumsum([0, *map(len, bags)])
        return Batch(
            indices, offsets, weights if self.weighted else None, self.feature_requires_grad, variable
        )

    def gradient(self, step: int, shape: tuple[int, ...]) -> Array:
        """With exact zeros, and with a whole sample of them, whose rows must still decay."""
        random = np.random.default_rng([self.seed, 2, step])
        values = _with_zeros(random, random.standard_normal(shape) * 10 ** random.uniform(-1, 0.5, shape))
        values[2:3] = 0
        return values * self.scale

    def _bags(self) -> int:
        features = len(self.settings.feature_table_map)
        return features * self.batch if isinstance(self.batch, int) else sum(map(sum, self.batch))


def _edges_first(random: np.random.Generator, rows: int, count: int) -> dict[int, None]:
    """Distinct rows, beginning with the last and the first."""
    return dict.fromkeys([rows - 1, 0, *random.choice(rows, min(rows, count), replace=False).tolist()])


def _with_zeros(random: np.random.Generator, values: Array) -> Array:
    return np.where(random.random(values.shape) < 0.1, 0.0, values)
