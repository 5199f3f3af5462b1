"""The same statements under eager autograd. A cut is a hook that zeroes what arrives at a tensor."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from truestep.verify.static.script import OPERATIONS, Script, Statement, value_of


class Eager:
    def __init__(self, script: Script) -> None:
        self.values: dict[str, Tensor] = {}
        self.results: list[str] = []
        """The names of the gradients, which are zeros where there is none."""
        self.largest = 1.0
        """Of all values and gradients, the intermediate ones too."""
        self._stopped, self._excluded, parameters = set[str](), set[str](), []
        for each in script:
            if each["op"] in ("data", "parameter"):
                wanted = each.get("trainable", not each.get("stop_gradient"))
                self._keep(each["out"], value_of(each).requires_grad_(wanted))
                parameters += [each["out"]] * (each["op"] == "parameter")
            elif each["op"] == "set_stop_gradient":
                self._stopped.add(each["name"])
            elif each["op"] == "gradients":
                self._differentiate(each, each["targets"], each["inputs"], each["outs"])
            elif each["op"] == "append_backward":
                names = each.get("parameter_list") or parameters
                self._differentiate(each, [each["loss"]], names, [f"{name}@GRAD" for name in names])
            else:
                self._keep(each["out"], OPERATIONS[each["op"]](*map(self._read, each["args"])))

    def _read(self, name: str) -> Tensor:
        return self.values[name].detach() if name in self._stopped else self.values[name]

    def _keep(self, name: str, value: Tensor) -> None:
        self.values[name] = self._seen(value)
        if value.requires_grad:
            value.register_hook(functools.partial(self._arriving, name))

    def _arriving(self, name: str, grad: Tensor | None) -> Tensor | None:
        if grad is None:
            return None
        return torch.zeros_like(grad) if name in self._stopped | self._excluded else self._seen(grad)

    def _seen(self, value: Tensor) -> Tensor:
        self.largest = max(self.largest, float(value.detach().abs().max()))
        return value

    def _differentiate(
        self, each: Statement, targets: Sequence[str], inputs: Sequence[str], outs: Sequence[str]
    ) -> None:
        self._excluded = set(each.get("no_grad_set") or ())
        seeds = dict(
            reversed(list(zip(targets, each.get("target_gradients") or [None] * len(targets), strict=True)))
        )
        ends = [name for name in seeds if self.values[name].requires_grad]
        given = [
            torch.ones_like(self.values[x]) if seeds[x] is None else self._read(str(seeds[x])) for x in ends
        ]
        for name, out in zip(inputs, outs, strict=True):
            start, grad = self.values[name], None
            if ends and start.requires_grad:
                tensors = [self.values[x] for x in ends]
                (grad,) = torch.autograd.grad(tensors, start, given, create_graph=True, allow_unused=True)
            self._keep(out, torch.zeros_like(start) if grad is None else grad.clone())
        self.results += outs
