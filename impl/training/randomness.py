"""The random generators that a run may draw from, as data that a checkpoint can hold."""

import contextlib
import random
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch


def _numpy_state() -> tuple[Any, ...]:
    state: Any = np.random.get_state()
    return state[0], state[1].tolist(), *state[2:]


READERS: dict[str, Callable[[], Any]] = {
    "python": random.getstate,
    "numpy": _numpy_state,
    "torch": torch.get_rng_state,
    "cuda": lambda: torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else None,
    "xpu": lambda: torch.xpu.get_rng_state_all() if torch.xpu.is_initialized() else None,
    "mps": lambda: torch.mps.get_rng_state() if torch.backends.mps.is_available() else None,
}


def capture(batches: Any = None) -> dict[str, Any]:
    """The global generators, and any that the loader has of its own."""
    loader = [generator.get_state() for generator in _generators(batches)]
    return {name: read() for name, read in READERS.items()} | {"loader": loader}


def drawn_since(state: Mapping[str, Any]) -> set[str]:
    return {name for name, read in READERS.items() if _comparable(read()) != _comparable(state[name])}


def _comparable(state: Any) -> Any:
    if isinstance(state, list):
        return [_comparable(x) for x in state]
    return state.tolist() if isinstance(state, torch.Tensor) else state


def restore(state: Mapping[str, Any], batches: Any = None) -> None:
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])
    torch.set_rng_state(state["torch"])
    for gpus, saved in ((torch.cuda, state["cuda"]), (torch.xpu, state.get("xpu"))):
        if saved is None or not gpus.is_available():
            continue
        if isinstance(saved, torch.Tensor):  # Format 1 has only the current GPU's.
            gpus.set_rng_state(saved)
        else:
            gpus.set_rng_state_all(saved[: gpus.device_count()])
    if state.get("mps") is not None and torch.backends.mps.is_available():
        torch.mps.set_rng_state(state["mps"])
    restore_loader(state["loader"], batches)


@contextlib.contextmanager
def preserved(batches: Any = None) -> Iterator[None]:
    before = capture(batches)
    try:
        yield
    finally:
        restore(before, batches)


def restore_loader(states: list[torch.Tensor], batches: Any) -> None:
    for generator, state in zip(_generators(batches), states, strict=False):
        generator.set_state(state)


def _generators(batches: Any) -> list[torch.Generator]:
    found = (getattr(x, "generator", None) for x in (batches, *samplers(batches)))
    return [x for x in found if isinstance(x, torch.Generator)]


def samplers(batches: Any) -> list[Any]:
    return [getattr(x, "sampler", None) for x in (batches, getattr(batches, "batch_sampler", None))]
