"""A small program as a list of statements, in the form of Paddle's recordings, and how to build it."""

import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import torch
from torch import Tensor

from truestep.impl import static

Statement: TypeAlias = Mapping[str, Any]
Script: TypeAlias = Sequence[Statement]

BINARY: Mapping[str, Callable[..., Tensor]] = {
    x: getattr(operator, x) for x in ("add", "sub", "mul", "matmul")
}
UNARY: Mapping[str, Callable[..., Tensor]] = {
    name: getattr(torch, name) for name in ("tanh", "sigmoid", "sin", "square", "relu", "mean")
}
OPERATIONS = {**BINARY, **UNARY}


@dataclass
class Built:
    main: static.Program = field(default_factory=static.Program)
    startup: static.Program = field(default_factory=static.Program)
    feed: dict[str, Tensor] = field(default_factory=dict)
    values: dict[str, Any] = field(default_factory=dict)
    results: list[str] = field(default_factory=list)
    """The names of the gradients. A parameter's is NAME@GRAD."""
    pair_order: list[str] = field(default_factory=list)
    callback_calls: int = 0

    def run(self, names: Sequence[str], feed: Mapping[str, Tensor] | None = None) -> dict[str, Tensor | None]:
        present = [name for name in names if self.values[name] is not None]
        self.startup.run()
        found = self.main.run(feed or self.feed, [self.values[name] for name in present])
        return dict.fromkeys(names) | dict(zip(present, found, strict=True))

    def _called(self, *_: object) -> None:
        self.callback_calls += 1


def value_of(statement: Statement) -> Tensor:
    return torch.tensor(statement["value"], dtype=torch.float64)


def build(script: Script) -> Built:
    built = Built()
    values = built.values

    def listed(statement: Statement, key: str, by_name: str = "") -> list[Any] | None:
        if statement.get(key) is None:
            return statement.get(by_name)
        return [None if name is None else values[name] for name in statement[key]]

    with static.program_guard(built.main, built.startup):
        for each in script:
            op, excluded = each["op"], listed(each, "no_grad_set", "no_grad_names")
            if op == "data":
                value = built.feed[each["out"]] = value_of(each)
                shape = [None, *value.shape[1:]] if each.get("free") else value.shape
                values[each["out"]] = static.data(
                    each["out"], shape, value.dtype, stop_gradient=each["stop_gradient"]
                )
            elif op == "parameter":
                values[each["out"]] = static.parameter(
                    each["out"], value_of(each), trainable=each["trainable"]
                )
            elif op == "set_stop_gradient":
                values[each["name"]].stop_gradient = each["value"]
            elif op == "gradients":
                ends, starts = ([values[name] for name in each[key]] for key in ("targets", "inputs"))
                found = static.gradients(ends, starts, listed(each, "target_gradients"), excluded)
                values |= dict(zip(each["outs"], found, strict=True))
                built.results += each["outs"]
            elif op == "append_backward":
                pairs = static.append_backward(
                    values[each["loss"]],
                    listed(each, "parameter_list", "parameter_names"),
                    excluded,
                    [built._called] if each.get("callbacks") else None,
                    listed(each, "checkpoints"),
                )
                built.pair_order = [parameter.name for parameter, _ in pairs]
                values |= {f"{parameter.name}@GRAD": grad for parameter, grad in pairs}
                built.results += [f"{name}@GRAD" for name in built.pair_order]
            else:
                arguments = [values[name] for name in each["args"]]
                values[each["out"]] = (
                    None if any(x is None for x in arguments) else OPERATIONS[op](*arguments)
                )
    return built
