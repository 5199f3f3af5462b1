"""Checks one call's inputs, and puts them in the single form that every back end takes.

In that form every index is in a bag, and every bag in a *segment*: consecutive bags of one table, whose
outputs are evenly spaced. Without pooling, each index is a bag of its own. The indices and offsets are
private copies, so nothing that the caller does before `backward` can send a kernel outside a table.
"""

import functools
import math
from collections.abc import Sequence, Sized
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from truestep.impl.embedding.settings import Settings, int64

Integers: TypeAlias = NDArray[np.int64]

SEGMENT = np.dtype([(name, np.int64) for name in ("table", "first_bag", "bags", "place", "stride")])
"""`place` is where the first bag starts in the flat output, and `stride` how far on the next one does."""


@dataclass(frozen=True)
class Lookups:
    indices: Tensor
    offsets: Tensor
    host_offsets: Integers
    segments: NDArray[Any]
    """In the order of their bags."""
    shape: tuple[int, ...]
    """The output's."""
    skipped: int

    def spans(self) -> tuple[Integers, Integers]:
        """Where each segment's indices begin and end."""
        first = self.segments["first_bag"]
        return self.host_offsets[first], self.host_offsets[first + self.segments["bags"]]

    def for_each_index(self, by_table: Integers) -> Tensor:
        """For each index, the entry of its table."""
        starts = np.append(self.spans()[0], len(self.indices))
        return _for_each_index(by_table[self.segments["table"]], starts, self.indices.device)


def prepare(
    settings: Settings,
    device: torch.device,
    indices: Tensor,
    offsets: Tensor,
    sample_weights: Tensor | None,
    feature_requires_grad: Sequence[bool] | Tensor | None,
    batch_sizes: Sequence[Sequence[int]] | None,
) -> tuple[Lookups, Tensor | None]:
    """The lookups, and the per-sample weights that go with them, still attached to the caller's."""
    for name, tensor in (("indices", indices), ("offsets", offsets)):
        _check_vector(name, tensor, device)
        if tensor.dtype not in (torch.int32, torch.int64):
            raise TypeError(f"{name} must be int32 or int64, not {tensor.dtype}.")
    if settings.pooling == "none" and (sample_weights is not None or batch_sizes is not None):
        given = "batch_size_per_feature_per_rank" if sample_weights is None else "per_sample_weights"
        raise ValueError(f'{given} needs bags to be pooled, and pooling is "none".')
    indices = indices.to(torch.int64, copy=True, memory_format=torch.contiguous_format)
    bounds = offsets.cpu().numpy().astype(np.int64)
    sizes = _batch_sizes(settings, len(bounds), batch_sizes)
    first_bags = np.concatenate([[0], sizes.sum(axis=1).cumsum()])
    _check_offsets(settings, bounds, first_bags, len(indices))
    starts = bounds[first_bags]

    if sample_weights is not None:
        _check_sample_weights(settings, sample_weights, starts, device)
    if feature_requires_grad is not None:
        wanted = np.asarray(torch.as_tensor(feature_requires_grad).cpu()) != 0
        if wanted.shape != (len(sizes),):
            raise ValueError(f"feature_requires_grad has shape {wanted.shape}, for {len(sizes)} features.")
        if sample_weights is not None:
            wanted_here = _for_each_index(wanted, starts, device)
            sample_weights = torch.where(wanted_here, sample_weights, sample_weights.detach())

    if settings.pooling == "none":
        bounds = np.arange(len(indices) + 1)
        segments, shape = _unpooled(settings, starts)
    else:
        segments, shape = _fixed(settings, sizes) if batch_sizes is None else _variable(settings, sizes)
    skipped = 0
    if (good := _in_range(settings, indices, starts)) is not None:
        kept_before = np.concatenate([[0], good.cpu().numpy().cumsum()])
        skipped, bounds, indices = len(indices) - int(kept_before[-1]), kept_before[bounds], indices[good]
        sample_weights = None if sample_weights is None else sample_weights[good]
    return _lookups(indices, bounds, segments, shape, skipped), sample_weights


def output_shape(
    settings: Settings, indices: Tensor, offsets: Tensor, batch_sizes: Sequence[Sequence[int]] | None
) -> tuple[int, ...]:
    """Needs no values, so it serves the meta device."""
    sizes = _batch_sizes(settings, len(offsets), batch_sizes)
    if settings.pooling == "none":
        return len(indices), settings.feature_dims[0]
    return (_fixed if batch_sizes is None else _variable)(settings, sizes)[1]


def joined(calls: Sequence[Lookups]) -> Lookups:
    """The lookups of several calls, whose outputs lie end to end."""
    segments, bounds = [], [np.zeros(1, np.int64)]
    indices = bags = outputs = 0
    for call in calls:
        segments.append(moved := call.segments.copy())
        moved["first_bag"] += bags
        moved["place"] += outputs
        bounds.append(call.host_offsets[1:] + indices)
        indices += len(call.indices)
        bags += len(call.host_offsets) - 1
        outputs += math.prod(call.shape)
    return _lookups(
        torch.cat([call.indices for call in calls]),
        np.concatenate(bounds),
        np.concatenate(segments),
        (outputs,),
    )


def one_to_a_bag(settings: Settings, indices: Tensor, starts: Integers) -> Lookups:
    """Indices that come table by table, each from its place in `starts`. Their outputs lie end to end."""
    counts, dims = np.diff(starts)[:, None], np.array(settings.tables)[:, 1:]
    segments = _segments(range(len(dims)), counts, _before(counts * dims), dims)
    return _lookups(indices, np.arange(len(indices) + 1), segments, (int((counts * dims).sum()),))


def _lookups(
    indices: Tensor, bounds: Integers, segments: NDArray[Any], shape: tuple[int, ...], skipped: int = 0
) -> Lookups:
    return Lookups(indices, torch.from_numpy(bounds).to(indices.device), bounds, segments, shape, skipped)


def _check_vector(name: str, tensor: object, device: torch.device) -> None:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a tensor, not a {type(tensor).__name__}.")
    if tensor.dim() != 1 or tensor.layout != torch.strided:
        raise ValueError(f"{name} must be dense and have one dimension, but has shape {tuple(tensor.shape)}.")
    if tensor.device != device:
        raise ValueError(f"{name} is on {tensor.device}, and the tables are on {device}.")


def _batch_sizes(settings: Settings, offsets: int, given: Sequence[Sequence[int]] | None) -> Integers:
    """The number of bags, by feature and rank."""
    features = len(settings.feature_table_map)
    if given is None:
        if not offsets or (offsets - 1) % features:
            raise ValueError(
                f"The length of offsets is {offsets}, but {features} features (of the tables "
                f"{list(settings.feature_table_map)}) with B bags each need {features} * B + 1 positions. "
                "The last is len(indices)."
            )
        return np.full((features, 1), (offsets - 1) // features, np.int64)
    name = "batch_size_per_feature_per_rank"
    ranks = [len(row) if isinstance(row, Sized) else 0 for row in given] if isinstance(given, Sized) else []
    if len(ranks) != features or len(set(ranks)) != 1 or not ranks[0]:
        raise ValueError(f"{name} must hold {features} lists of one length, one for each feature.")
    sizes = [[int64(f"{name}[{f}][{r}]", x, 0) for r, x in enumerate(row)] for f, row in enumerate(given)]
    if (bags := sum(map(sum, sizes))) + 1 != offsets:
        raise ValueError(
            f"{name} adds up to {bags} bags, so offsets needs {bags + 1} positions, not {offsets}."
        )
    return np.array(sizes, np.int64)


def _owner(settings: Settings, firsts: Integers, item: int) -> str:
    """Whose bag or index `item` is, where `firsts` has each feature's first one."""
    feature = int(np.clip(np.searchsorted(firsts, item, side="right") - 1, 0, len(firsts) - 2))
    return f"table {settings.feature_table_map[feature]} (feature {feature})"


def _check_offsets(settings: Settings, bounds: Integers, first_bags: Integers, count: int) -> None:
    wrong = bounds > count
    wrong[1:] |= bounds[1:] < bounds[:-1]
    wrong[0] |= bounds[0] != 0
    wrong[-1] |= bounds[-1] != count
    if not wrong.any():
        return
    at = int(wrong.argmax())
    if at == 0 and bounds[0]:
        cause = "the first offset must be 0"
    elif bounds[at] > count:
        cause = f"it overruns the {count} indices"
    elif at and bounds[at] < bounds[at - 1]:
        cause = f"it decreases from {bounds[at - 1]}"
    else:
        cause = f"the last offset must be the length of indices, {count}"
    owner = _owner(settings, first_bags, max(at - 1, 0))
    raise ValueError(f"Offset {bounds[at]} at position {at}, for {owner}, is wrong: {cause}.")


def _check_sample_weights(
    settings: Settings, weights: Tensor, starts: Integers, device: torch.device
) -> None:
    _check_vector("per_sample_weights", weights, device)
    if not weights.is_floating_point():
        raise TypeError(f"per_sample_weights must be floating point, not {weights.dtype}.")
    if len(weights) != starts[-1]:
        at = min(len(weights), int(starts[-1]))
        raise ValueError(
            f"The length of per_sample_weights is {len(weights)}, and that of indices {starts[-1]}. "
            f"They differ from position {at}, in {_owner(settings, starts, at)}."
        )


def _for_each_index(by_feature: NDArray[Any], starts: Integers, device: torch.device) -> Tensor:
    values, counts = (torch.from_numpy(x).to(device) for x in (by_feature, np.diff(starts)))
    return values.repeat_interleave(counts, output_size=int(starts[-1]))


def _in_range(settings: Settings, indices: Tensor, starts: Integers) -> Tensor | None:
    """Which indices are, or None if all. Raises unless bad ones are to be skipped."""
    rows = np.array([settings.tables[table][0] for table in settings.feature_table_map], np.int64)
    if indices.is_cpu:  # One pass, in which a negative index reads as a huge one.
        used = starts[:-1] < starts[1:]
        largest = np.maximum.reduceat(indices.numpy().view(np.uint64), starts[:-1][used])
        if (largest < rows[used].view(np.uint64)).all():
            return None
    limits = _for_each_index(rows, starts, indices.device)
    good = (indices >= 0) & (indices < limits)
    if good.all():
        return None
    if settings.bad_indices == "skip":
        return good
    at = int((~good).nonzero()[0])
    raise IndexError(
        f"Index {int(indices[at])} at position {at} is out of range for {_owner(settings, starts, at)}, "
        f'which has {int(limits[at])} rows. bad_indices="skip" would count and skip it.'
    )


def _segments(tables: Sequence[int], bags: Integers, places: Integers, strides: Any) -> NDArray[Any]:
    """From arrays by feature and rank."""
    found = np.empty(bags.shape, SEGMENT)
    found["table"] = np.array(tables)[:, None]
    found["first_bag"] = _before(bags)
    found["bags"], found["place"], found["stride"] = bags, places, strides
    return found[bags > 0]


def _before(counts: Integers) -> Integers:
    """The sum of all that come before each, in row-major order."""
    return np.asarray(counts.cumsum().reshape(counts.shape) - counts)


def _fixed(settings: Settings, sizes: Integers) -> tuple[NDArray[Any], tuple[int, ...]]:
    return _layout_of_size(settings.feature_table_map, tuple(settings.feature_dims), int(sizes[0, 0]))


@functools.lru_cache(maxsize=32)
def _layout_of_size(
    tables: tuple[int, ...], feature_dims: tuple[int, ...], size: int
) -> tuple[NDArray[Any], tuple[int, ...]]:
    dims = np.array(feature_dims)[:, None]
    segments = _segments(tables, np.full(dims.shape, size), _before(dims), dims.sum())
    segments.flags.writeable = False
    return segments, (size, sum(feature_dims))


def _variable(settings: Settings, sizes: Integers) -> tuple[NDArray[Any], tuple[int, ...]]:
    """Inputs come by feature and then rank, and outputs go by rank and then feature."""
    dims = np.array(settings.feature_dims)[:, None]
    return _segments(settings.feature_table_map, sizes, _before((sizes * dims).T).T, dims), (
        int((sizes * dims).sum()),
    )


def _unpooled(settings: Settings, starts: Integers) -> tuple[NDArray[Any], tuple[int, ...]]:
    dim = settings.feature_dims[0]
    return _segments(settings.feature_table_map, np.diff(starts)[:, None], starts[:-1, None] * dim, dim), (
        int(starts[-1]),
        dim,
    )
