"""The hooks of parameters. Each run calls those that are registered then, with real tensors."""

import operator
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, fx

from truestep.impl.static.core import Core, name_of

_both = operator.attrgetter("_backward_hooks", "_post_accumulate_grad_hooks")


def present(parameters: Sequence[Tensor]) -> list[tuple[bool, ...]] | None:
    """Which kinds of hook each has, or None if none ever had any."""
    found = list(map(_both, parameters))
    return None if found.count((None, None)) == len(found) else [tuple(map(bool, x)) for x in found]


def applies_to(node: fx.Node) -> bool:
    parameter = node.meta.get("gradient_of")
    return parameter is not None and bool(parameter._backward_hooks)


def caller(parameter: Tensor) -> Callable[[Tensor], Tensor]:
    def call_hooks(grad: Tensor) -> Tensor:
        grad = grad.clone()  # A hook may write into it or keep it, and other gradients may share its memory.
        for hook in list(parameter._backward_hooks.values()):  # type: ignore[union-attr]
            with torch.no_grad():
                new = hook(grad)
            if new is not None and (new.shape, new.dtype) != (grad.shape, grad.dtype):
                raise RuntimeError(f"The hook {hook!r} has changed the shape or the dtype of a gradient.")
            grad = grad if new is None else new
        return grad

    return call_hooks


def accumulate(grads: Sequence[tuple[Tensor, Tensor | None]]) -> None:
    """Set each `.grad`, as a backward pass after `zero_grad` does."""
    for parameter, grad in grads:
        parameter.grad = grad
        if parameter._post_accumulate_grad_hooks and grad is not None:
            for hook in list(parameter._post_accumulate_grad_hooks.values()):
                with torch.no_grad():
                    hook(parameter)


def check_not_differentiated(core: Core) -> None:
    for node in filter(applies_to, core.differentiated):
        raise NotImplementedError(
            f"{name_of(node)} is differentiated again, but its parameter has a hook, which only runs on real "
            "tensors. Remove the hook, and compute what it does from the gradient in the program."
        )


def check_not_accumulated(core: Core) -> None:
    stepped = {id(x) for _, pairs in core.optimizers.values() for x, _ in pairs}
    for node in core.unstepped:
        parameter = node.meta["gradient_of"]
        if parameter._post_accumulate_grad_hooks and id(parameter) not in stepped:
            raise NotImplementedError(
                f"The parameter of {name_of(node)} has a post-accumulate hook, which would never run, since "
                "append_backward sets no .grad. Use minimize, or remove the hook."
            )
