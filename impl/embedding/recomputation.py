"""Finds a lookup that activation checkpointing repeats after an earlier backward pass has stepped its rows.

A reentrant checkpoint leaves no trace of the first call in the graph. But autograd numbers its nodes in the
order in which a thread makes them, which shows whether the node that repeats the lookup is older than a step.
"""

import threading
import weakref
from dataclasses import dataclass

import torch
from torch import nn


@dataclass(slots=True)
class _Times:
    """Each time is the number that the next node of `thread` would have got."""

    thread: threading.Thread
    last_lookup: int = 0
    last_step: int = 0


# Kept outside the modules, since the numbers mean nothing in the process that loads a pickle.
_TIMES: weakref.WeakKeyDictionary[nn.Module, _Times] = weakref.WeakKeyDictionary()


def note_lookup(module: nn.Module) -> None:
    thread, times = threading.current_thread(), _TIMES.get(module)
    if times is None or times.thread is not thread:
        times = _TIMES[module] = _Times(thread)
    times.last_lookup = torch._C._autograd._get_sequence_nr()


def note_step(module: nn.Module) -> None:
    """A GPU's backward pass has a thread of its own, which knows only that the last lookup has passed."""
    if times := _TIMES.get(module):
        same_thread = times.thread is threading.current_thread()
        times.last_step = torch._C._autograd._get_sequence_nr() if same_thread else times.last_lookup


def stepped_since_running_node(module: nn.Module) -> bool:
    """Whether the module has stepped in backward since the node that autograd is now running was made."""
    node, times = torch._C._current_autograd_node(), _TIMES.get(module)
    return node is not None and times is not None and node._sequence_nr() < times.last_step
