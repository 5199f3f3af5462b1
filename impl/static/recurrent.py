"""Stacked recurrent layers, one at a time. torch's symbolic form of a stack leaves out the dropout."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

_STACKS = (torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu)


def has_dropout(func: Any, args: Sequence[Any]) -> bool:
    """Whether `layer_by_layer` takes this call. A packed sequence's arguments come in another order."""
    return func in _STACKS and len(args) == 9 and isinstance(args[3], bool) and bool(args[5] and args[6])


def with_plain_states(results: Sequence[Tensor]) -> tuple[Tensor, ...]:
    """In torch 2.11, the symbolic form of an LSTM gives its last states a fourth dimension, of size one."""
    return tuple(x.squeeze(1) if x.dim() == 4 else x for x in results)


def layer_by_layer(func: Any, args: Sequence[Any]) -> tuple[Tensor, ...]:
    x, start, weights, biased, layers, dropout, _, both_ways, batch_first = args
    x = x.transpose(0, 1) if batch_first else x
    ways, count, ends = 1 + both_ways, len(weights) // layers, []
    for layer in range(layers):
        rows, own = slice(layer * ways, (layer + 1) * ways), weights[layer * count : (layer + 1) * count]
        hidden = start[rows] if isinstance(start, Tensor) else [part[rows] for part in start]
        x = torch.dropout(x, dropout, train=layer > 0)
        x, *end = with_plain_states(func(x, hidden, own, biased, 1, 0.0, True, both_ways, False))
        ends.append(end)
    return x.transpose(0, 1) if batch_first else x, *map(torch.cat, zip(*ends, strict=True))
