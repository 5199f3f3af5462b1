"""Plays a scenario on a subject one step at a time, and records what each step did."""

import copy
import functools
import io
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from truestep.impl.optim.options import BACKEND_FLAGS
from truestep.verify import oracle
from truestep.verify.bounds import Array, Bounded, Precision
from truestep.verify.core.devices import using_threads
from truestep.verify.core.errors import Violation, blaming
from truestep.verify.core.evidence import flat, real_name
from truestep.verify.optim.subject import Subject
from truestep.verify.scenario import Guarded, Scenario, inputs

_PIECE = 1 << 13
"""The oracle takes this many elements at a time, so that its temporaries stay in the cache."""


@dataclass(frozen=True)
class Snapshot:
    """A parameter and its state."""

    values: Mapping[str, Array]
    count: float | None

    def equals(self, other: "Snapshot") -> bool:
        return (self.count, self.values.keys()) == (other.count, other.values.keys()) and all(
            np.array_equal(array, other.values[key], equal_nan=True) for key, array in self.values.items()
        )


@dataclass(frozen=True)
class Transition:
    """One step of parameters that share options, dtype and step count, laid end to end."""

    members: Mapping[int, Tensor]
    """The parameters, by their place in the scenario."""
    before: Mapping[str, Array]
    grad: Array
    after: Mapping[str, Array]
    options: Mapping[str, Any]
    count: int
    dtype: str

    @property
    def moved(self) -> bool:
        return not np.array_equal(self.before["param"], self.after["param"], equal_nan=True)

    def expected(self, subject: Subject) -> dict[str, Bounded]:
        """The oracle's step from the subject's own state, so that errors do not add up over a trajectory.

        The first step starts from no state, or a wrong initial value would be taken on trust.
        """
        arrays = {key: x for key, x in self.before.items() if key == "param" or self.count > 1}
        return _oracle_step(
            subject.entry.oracle,
            tuple((key, array.tobytes()) for key, array in sorted({**arrays, "grad": self.grad}.items())),
            tuple(sorted(self.options.items())),
            self.count,
            Precision(self.dtype, subject.rounding if self.dtype in ("float16", "bfloat16") else "once"),
        )

    def locate(self, at: int) -> str:
        for index, param in self.members.items():
            shape = (*param.shape, 2) if param.is_complex() else param.shape
            if at < (size := int(np.prod(shape))):
                element = [int(i) for i in np.unravel_index(at, shape)]
                return f"tensor {index} at {element} ({real_name(param.dtype)}, step {self.count})"
            at -= size
        raise IndexError(at)


@functools.lru_cache(maxsize=128)
def _oracle_step(
    name: str,
    arrays: tuple[tuple[str, bytes], ...],
    options: tuple[tuple[str, Any], ...],
    count: int,
    precision: Precision,
) -> dict[str, Bounded]:
    """Back ends that agree bit for bit ask the same question, which is answered once."""
    whole, pieces = {key: np.frombuffer(data) for key, data in arrays}, []
    for start in range(0, max(whole["param"].size, 1), _PIECE):
        state = {key: array[start : start + _PIECE] for key, array in whole.items()}
        param, grad = state.pop("param"), state.pop("grad")
        pieces.append(oracle.step(name, param, grad, state, dict(options), count, precision))
    values = _joined([{key: x.value for key, x in piece.items()} for piece in pieces])
    errors = _joined([{key: x.error for key, x in piece.items()} for piece in pieces])
    return {key: Bounded(values[key], errors[key]) for key in values}


@dataclass(frozen=True)
class Checkpoint:
    """All that another optimizer needs to go on from where this one was."""

    subject: Subject
    state_dict: Mapping[str, Any]
    params: Sequence[Tensor]
    snapshots: Sequence[Snapshot]
    counts: Sequence[int]


class StepRecorder:
    def __init__(self, subject: Subject, scenario: Scenario) -> None:
        self.subject, self.scenario = subject, scenario
        starts, *self._grads = inputs(scenario.params, scenario.dtype, scenario.steps, scenario.seed)
        self._guards: dict[str, Guarded] = {}
        self._counts = [0] * len(scenario.params)
        self.params = [self._place(f"tensor {i}", starts[i], x.layout) for i, x in enumerate(scenario.params)]
        # A lone group's options go through the constructor, so that both routes are tested.
        lone = len(scenario.groups) == 1
        groups = [{"params": [], **({} if lone else options)} for options in scenario.groups]
        for spec, param in zip(scenario.params, self.params, strict=True):
            groups[spec.group]["params"].append(param)
        with blaming(f"the constructor of {subject}"):
            self.optimizer = subject.build(groups, scenario.groups[0] if lone else {})
        # What the oracle is told comes from the scenario and torch's defaults, never from the subject.
        defaults = subject.entry.defaults
        self._options = [{**defaults, **options} for options in scenario.groups]
        if scenario.tensor_lr:
            for group, options in zip(self.optimizer.param_groups, self._options, strict=True):
                group["lr"] = torch.tensor(options["lr"], dtype=torch.float64)

    def set_up(self, step: int) -> None:
        """Do what the user does before `step`: schedule, disturb the state, and provide gradients."""
        if step:
            self._schedule()
        if step == 1:
            self._disturb_state()
        for i, (spec, param) in enumerate(zip(self.scenario.params, self.params, strict=True)):
            values = self._grads[step][i]
            if step in spec.missing:
                param.grad = None
            elif self.scenario.reuse_grads and param.grad is not None:
                param.grad.copy_(values)
            else:
                param.grad = self._place(
                    f"the gradient of tensor {i}", values, spec.grad_layout or spec.layout
                )

    def checkpoint(self, *, through_file: bool = False) -> Checkpoint:
        with blaming(f"saving a checkpoint of {self.subject}"):
            state_dict = self.optimizer.state_dict()
            if through_file:
                torch.save(state_dict, file := io.BytesIO())
                state_dict = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
        params, snapshots = [x.clone() for x in self.params], list(map(self._snapshot, self.params))
        return Checkpoint(self.subject, _copied(state_dict), params, snapshots, list(self._counts))

    def resume(self, checkpoint: Checkpoint) -> None:
        """Take over the parameters, and the state through `load_state_dict`."""
        flags = [{name: group.get(name) for name in BACKEND_FLAGS} for group in self.optimizer.param_groups]
        with blaming(f"load_state_dict of {self.subject}"):
            self.optimizer.load_state_dict(loaded := _copied(checkpoint.state_dict))
        if self.subject.peer:  # torch would go on with the checkpoint's back end.
            for group, own, saved in zip(
                self.optimizer.param_groups, flags, loaded["param_groups"], strict=True
            ):
                group.update(own)
                # And it rounds these to the parameter's dtype, which is a known fault of its own.
                for param, index in zip(group["params"], saved["params"], strict=True):
                    state = checkpoint.state_dict["state"].get(index, {})
                    for key in state.keys() & oracle.SCALAR_STATE:
                        self.optimizer.state[param][key] = state[key].clone()
        self._counts = list(checkpoint.counts)
        for i, param in enumerate(self.params):
            param.copy_(checkpoint.params[i])
            if not self._snapshot(param).equals(checkpoint.snapshots[i]):
                raise Violation(
                    f"tensor {i}'s state changed in a checkpoint from {checkpoint.subject} to {self.subject}"
                )

    def step(self, take: Callable[[], object] | None = None) -> list[Transition]:
        """Step once, or call `take`. Raises a Violation if anything changed that should not have."""
        before = [self._snapshot(param) for param in self.params]
        grads = [None if param.grad is None else flat(param.grad) for param in self.params]
        versions = [param._version for param in self.params]
        with blaming(f"step() of {self.subject}"), using_threads(self.scenario.threads):
            (take or self.optimizer.step)()
        after = [self._snapshot(param) for param in self.params]

        for what, guarded in self._guards.items():
            if not guarded.intact():
                raise Violation(f"the step wrote to memory outside {what}")
        for group, options in zip(self.optimizer.param_groups, self._options, strict=True):
            if float(group["lr"]) != options["lr"]:
                raise Violation(f"the step changed lr from {options['lr']} to {float(group['lr'])}")
        alike: dict[tuple[int, str, int, object], list[int]] = defaultdict(list)
        for i, (param, grad) in enumerate(zip(self.params, grads, strict=True)):
            if grad is None:
                if not after[i].equals(before[i]):
                    raise Violation(f"tensor {i} has no gradient, but it or its state changed")
                continue
            self._counts[i] += 1
            if param.grad is None or not np.array_equal(flat(param.grad), grad):
                raise Violation(f"the step changed the gradient of tensor {i}")
            if after[i].count not in (None, self._counts[i]):
                raise Violation(
                    f"tensor {i} has had {self._counts[i]} steps, but its count is {after[i].count}"
                )
            if param.numel() and param._version == versions[i]:
                raise Violation(f"tensor {i} was stepped with no new _version, so autograd cannot notice")
            numbers = [before[i].values.get(key, np.empty(0))[:1].tobytes() for key in oracle.SCALAR_STATE]
            keys = (frozenset(before[i].values), frozenset(after[i].values), *numbers)
            alike[self.scenario.params[i].group, real_name(param.dtype), self._counts[i], keys].append(i)
        return [
            Transition(
                members={i: self.params[i] for i in members},
                before=_joined([before[i].values for i in members]),
                grad=np.concatenate([grad for i in members if (grad := grads[i]) is not None]),
                after=_joined([after[i].values for i in members]),
                options=dict(self._options[index]),
                count=count,
                dtype=dtype,
            )
            for (index, dtype, count, _), members in alike.items()
        ]

    def _schedule(self) -> None:
        for group, options in zip(self.optimizer.param_groups, self._options, strict=True):
            options["lr"] *= self.scenario.lr_factor
            group["lr"] *= self.scenario.lr_factor

    def _disturb_state(self) -> None:
        for i, (spec, param) in enumerate(zip(self.scenario.params, self.params, strict=True)):
            state = self.optimizer.state.get(param, {})
            if self._counts[i] and "step" in state:
                state["step"] += self.scenario.late
                self._counts[i] += self.scenario.late
            for key in state.keys() - {"step", *oracle.SCALAR_STATE} if spec.state_layout else ():
                state[key] = self._place(f"{key!r} of tensor {i}", state[key], str(spec.state_layout))

    def _place(self, what: str, values: Tensor, layout: str) -> Tensor:
        self._guards[what] = Guarded(values, layout, self.subject.device)
        return self._guards[what].tensor

    def _snapshot(self, param: Tensor) -> Snapshot:
        state = dict(self.optimizer.state.get(param, {}))
        count = float(state.pop("step")) if "step" in state else None
        reals = param.numel() * (1 + param.is_complex())
        numbers = {key: np.full(reals, float(state.pop(key))) for key in oracle.SCALAR_STATE if key in state}
        for key, value in state.items():
            if not isinstance(value, Tensor) or (value.shape, value.dtype) != (param.shape, param.dtype):
                raise Violation(f"the state {key!r} is not a tensor of its parameter's shape and dtype")
        return Snapshot(
            {key: flat(value) for key, value in {"param": param, **state}.items()} | numbers, count
        )


def _joined(values: Sequence[Mapping[str, Array]]) -> dict[str, Array]:
    return {key: np.concatenate([each[key] for each in values]) for key in values[0]}


def _copied(state_dict: Mapping[str, Any]) -> dict[str, Any]:
    """A state dict shares its tensors with the optimizer that gave it, and with the one that loads it."""
    state = {i: {key: x.clone() for key, x in own.items()} for i, own in state_dict["state"].items()}
    return {"state": state, "param_groups": copy.deepcopy(state_dict["param_groups"])}
