"""What a module is built with, checked once."""

import functools
import math
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import Any

import torch

from truestep.impl.arguments import one_of, whole
from truestep.impl.compiler import terms, tracing
from truestep.impl.compiler.program import Program
from truestep.impl.embedding.rules import RULES
from truestep.impl.optim.options import SCHEDULER_ROUNDING

DTYPES = (torch.float32, torch.float16, torch.bfloat16, torch.float64)


@dataclass(frozen=True)
class Settings:
    tables: tuple[tuple[int, int], ...]
    feature_table_map: tuple[int, ...]
    optimizer: str
    pooling: str
    eps: float
    weight_decay: float
    weight_decay_mode: str
    max_norm: float | None
    max_gradient: float | None
    stochastic_rounding: bool
    bad_indices: str

    def __post_init__(self) -> None:
        one_of("optimizer", self.optimizer, RULES)
        one_of("pooling", self.pooling, ("sum", "mean", "none"))
        one_of("weight_decay_mode", self.weight_decay_mode, ("l2", "decoupled"))
        one_of("bad_indices", self.bad_indices, ("raise", "skip"))
        one_of("stochastic_rounding", self.stochastic_rounding, (True, False))
        if not self.feature_table_map:
            raise ValueError("feature_table_map is empty. Name the table of at least one feature.")
        for feature, table in enumerate(self.feature_table_map):
            if table >= len(self.tables):
                raise ValueError(
                    f"feature_table_map[{feature}] is {table}, but the last table is {len(self.tables) - 1}."
                )
        if self.pooling == "none" and len(set(self.feature_dims)) > 1:
            raise ValueError(
                f'pooling="none" returns one matrix, so it needs equal dimensions, not {self.feature_dims}.'
            )

    @functools.cached_property
    def feature_dims(self) -> list[int]:
        return [self.tables[table][1] for table in self.feature_table_map]

    @property
    def program(self) -> Program:
        switches = {"lr": True, "eps": True, "decoupled": self.weight_decay_mode == "decoupled"}
        switches |= {"weight_decay": bool(self.weight_decay), "max_norm": bool(self.max_norm)}
        return tracing.trace(RULES[self.optimizer], tuple(switches.items()), frozenset())

    def scalars(self, lr: float) -> list[float]:
        """The values of the program's scalar terms."""
        options = {"lr": lr, "eps": self.eps, "weight_decay": self.weight_decay, "max_norm": self.max_norm}
        return [terms.evaluate(node, options, {}) for node in self.program.scalars]


def int64(name: str, value: Any, least: int) -> int:
    return whole(name, value, least, 2**63 - 1)


def amount(name: str, value: Any, *, slack: float = 0.0) -> float:
    """A finite number that is not negative."""
    if isinstance(value, str | bool) or not hasattr(value, "__float__"):
        raise TypeError(f"{name} must be a number, not {value!r}.")
    if not -slack <= float(value) < math.inf:
        raise ValueError(f"{name} must be a finite number of 0 or more, not {value!r}.")
    return float(value)


def learning_rate(value: Any) -> float:
    return amount("lr", value, slack=SCHEDULER_ROUNDING)


def limit(name: str, value: Any) -> float | None:
    """FBGEMM writes 0 for no max_norm, and would clip everything away at a max_gradient of 0."""
    if value is not None and not amount(name, value):
        raise ValueError(f"{name} must be above 0. Pass None for no limit.")
    return None if value is None else float(value)


def table_shapes(tables: Any) -> tuple[tuple[int, int], ...]:
    shapes = []
    for number, shape in enumerate(tables if isinstance(tables, Iterable) else ()):
        if not isinstance(shape, Collection) or len(shape) != 2:
            raise TypeError(f"Table {number} must be a pair (rows, dim), not {shape!r}.")
        rows, dim = shape
        shapes.append(
            (int64(f"The rows of table {number}", rows, 1), int64(f"The dim of table {number}", dim, 1))
        )
    if not shapes:
        raise ValueError(f"tables must be a list of at least one (rows, dim), not {tables!r}.")
    return tuple(shapes)
