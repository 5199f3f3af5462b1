"""`gradients`, `append_backward` and `minimize`."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import fx
from torch.optim import Optimizer

from truestep.impl.static import capture, context, hooks, sizes, tensors
from truestep.impl.static.core import Core, can_have_gradient, clock, first_version, name_of
from truestep.impl.static.derive import derive
from truestep.impl.static.program import Program
from truestep.impl.static.values import Value, Values, listed, node_of
from truestep.impl.static.variable import Variable, describe, variable_of

Callback = Callable[[Program, fx.Node], object]


def gradients(
    targets: Values,
    inputs: Values,
    target_gradients: Value | Iterable[Value | None] | None = None,
    no_grad_set: Values | None = None,
) -> list[Variable | None]:
    """Append the gradient of the sum of `targets` for each of `inputs`, or None where there is no path."""
    targets, inputs = listed(targets), listed(inputs)
    core = _owner([*targets, *inputs])
    with capture.building(core):
        ends, starts = _nodes(core, targets, "targets"), _sources(core, inputs, "inputs")
        given = [None] * len(ends) if target_gradients is None else listed(target_gradients)
        if len(given) != len(ends):
            names = ", ".join(map(name_of, ends))
            raise ValueError(f"There are {len(given)} target gradients for the {len(ends)} targets {names}.")
        seeds: dict[fx.Node, fx.Node | None] = {}
        for target, seed in zip(ends, given, strict=True):
            seeds.setdefault(target, None if seed is None else _seed(core, target, seed))
        excluded = set(_sources(core, no_grad_set, "no_grad_set"))
        return _named(core, starts, derive(core, seeds, starts, excluded, differentiable=True))


def append_backward(
    loss: Value,
    parameter_list: Values | None = None,
    no_grad_set: Values | None = None,
    callbacks: Callback | Iterable[Callback] | None = None,
    checkpoints: Values | None = None,
) -> list[tuple[Variable, Variable]]:
    """Append the backward pass of `loss`, and return each parameter that has a gradient, with that gradient.

    Each callback is called with the program and the fx node of every operation that was added. Of the values
    before the last of `checkpoints`, only those are kept, and the others are computed again.
    """
    core = _owner([loss])
    with capture.building(core):
        pairs = _append_backward(core, loss, parameter_list, no_grad_set, callbacks, checkpoints)
        for _, grad in pairs:
            core.put(core.unstepped, grad._node, None)
        hooks.check_not_accumulated(core)
    return pairs


def _append_backward(
    core: Core, loss: Value, parameter_list: Any, no_grad_set: Any, callbacks: Any, checkpoints: Any
) -> list[tuple[Variable, Variable]]:
    callbacks = listed(callbacks)
    if wrong := [x for x in callbacks if not callable(x)]:
        raise TypeError(f"callbacks takes functions of (program, node), not {wrong[0]!r:.60}.")
    with capture.building(core):
        end = node_of(core, loss, "loss")
        if not can_have_gradient(end.meta["val"]):
            raise TypeError(f"The loss {name_of(end)} is {end.meta['val'].dtype}, which has no gradient.")
        excluded = set(_sources(core, no_grad_set, "no_grad_set"))
        kept = set(_nodes(core, checkpoints, "checkpoints"))
        parameters = core.owner._parameters() if parameter_list is None else _parameters(core, parameter_list)
        last = next(iter(reversed(core.graph.nodes)))
        found = derive(core, {end: None}, parameters, excluded, differentiable=False, checkpoints=kept)
        pairs = zip(parameters, _named(core, parameters, found), strict=True)
        result = [(tensors.lift(core, node.meta["tensor"]), grad) for node, grad in pairs if grad is not None]
        for node in [node for node in core.graph.nodes if last < node] if callbacks else ():
            # A callback's torch calls are recorded like any others.
            with torch._C._EnableTorchFunction(), context.watching(True):
                for callback in callbacks:
                    callback(core.owner, node)
    return result


def minimize(
    loss: Value,
    optimizer: Optimizer,
    *,
    no_grad_set: Values | None = None,
    callbacks: Callback | Iterable[Callback] | None = None,
    checkpoints: Values | None = None,
) -> list[tuple[Variable, Variable]]:
    """`append_backward` for the optimizer's parameters. Each run of the program then ends with its step."""
    if not (hasattr(optimizer, "param_groups") and hasattr(optimizer, "step")):
        raise TypeError(f"minimize needs an optimizer that has been built, not {optimizer!r:.60}.")
    core = _owner([loss])
    with capture.building(core):
        end = node_of(core, loss, "loss")
        if optimizer in core.optimizers:
            raise ValueError(f"The optimizer already minimizes a loss. Add {name_of(end)} to that one.")
        own = [x for group in optimizer.param_groups for x in group["params"]]
        if symbolic := [x for x in own if isinstance(x, Variable)]:
            raise TypeError(
                f"The optimizer holds the Variable {symbolic[0].name}. Give it program.parameters()."
            )
        pairs = _append_backward(
            core, loss, [x for x in own if id(x) in core.lifted], no_grad_set, callbacks, checkpoints
        )
        if not pairs:
            raise ValueError(f"{name_of(end)} has a gradient for none of the optimizer's parameters.")
        stepped = [(tensors.source(x).meta["tensor"], grad._node) for x, grad in pairs]  # type: ignore[union-attr]
        core.put(core.optimizers, optimizer, (end, stepped))
        core.put(vars(core), "step_time", next(clock))
        trained = {id(x) for x in own if x.requires_grad}
        left_out = {
            id(x): name_of(node)
            for node in core.owner._parameters()
            if id(x := node.meta["tensor"]) not in trained
        }
        core.put(core.left_out, optimizer, left_out)
    return pairs


def _owner(values: Sequence[Any]) -> Core:
    if (recording := context.watcher()) and not recording.running:
        recording.generators.check_others()  # A draw in Python may have picked the values.
    return capture.owner(values)


def _nodes(core: Core, values: Any, role: str) -> list[fx.Node]:
    return [node_of(core, value, role) for value in listed(values)]


def _sources(core: Core, values: Any, role: str) -> list[fx.Node]:
    return list(map(first_version, _nodes(core, values, role)))


def _parameters(core: Core, values: Any) -> list[fx.Node]:
    sources = {variable._node: tensors.source(variable) for _, variable in core.lifted.values()}
    nodes = list(dict.fromkeys(sources.get(x) or x for x in _sources(core, values, "parameter_list")))
    if wrong := [node for node in nodes if "tensor" not in node.meta]:
        raise ValueError(
            f"parameter_list has {name_of(wrong[0])}, which is not a parameter. Use gradients for it."
        )
    return nodes


def _seed(core: Core, target: fx.Node, given: Any) -> fx.Node:
    seed = node_of(core, given, "target_gradients")
    ours, theirs = target.meta["val"], seed.meta["val"]
    with core.sizes.inside_torch():  # The second comparison ties two free sizes together.
        alike = list(map(sizes.example, ours.shape)) == list(map(sizes.example, theirs.shape))
        if not (alike and ours.shape == theirs.shape and can_have_gradient(theirs)):
            raise ValueError(
                f"The target gradient {name_of(seed)} is {describe(core, theirs)}, but its target "
                f"{name_of(target)} is {describe(core, ours)}."
            )
    return seed


def _named(core: Core, inputs: Sequence[fx.Node], grads: Sequence[fx.Node | None]) -> list[Variable | None]:
    """Each gradient gets a node of its own, `NAME@GRAD`, though autograd may give several the same."""
    made: dict[fx.Node, Variable] = {}
    for node, grad in zip(inputs, grads, strict=True):
        if grad is not None and node not in made:
            name = core.unused_name(f"{name_of(node)}@GRAD")
            made[node] = variable_of(core, core.renamed(grad, name, gradient_of=node.meta.get("tensor")))
    return [made.get(node) for node in inputs]
