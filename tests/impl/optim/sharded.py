"""For ranks.py: parameters that are spread over the ranks beside plain copies, which must keep their bits."""

import functools

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.placement_types import _StridedShard

from truestep.impl import optim

EIGHT_BITS, STOCHASTIC, KAHAN = {"state_format": "8bit"}, {"rounding": "stochastic"}, {"rounding": "kahan"}

# Shards of these are whole blocks, cut blocks, are uneven or are empty. The last stays a plain tensor.
SHAPES = [(12, 768), (37, 11), (5, 64), (1, 70), (768,), (100,), (1,), (4, 3, 5), (), (3, 50)]


@optim.from_rule(lr=0.01)
def Peaks(param, grad, state, h):
    """It has a maximum, a reduction that waits for another, and state that is per tensor."""
    peak = 0.5 * state.scalar("peak", 0) + (-grad.abs()).amax().abs() + grad.amax().abs()
    average = 0.9 * state["average"] + grad / (peak + 1)
    return {"peak": peak, "average": average, "param": param - h.lr * (average - average.mean())}


@functools.cache
def mesh_of(*shape):
    """The first size is -1, for the ranks that the others leave."""
    sizes = torch.empty(dist.get_world_size()).view(shape).shape
    return init_device_mesh("cpu", tuple(sizes), mesh_dim_names=tuple("ab"[: len(shape)]))


def layouts():
    """Each is a mesh, and the placements of a parameter of some shape."""
    found = {
        "rows": (mesh_of(-1), lambda _: [Shard(0)]),
        "columns": (mesh_of(-1), lambda shape: [Shard(1) if len(shape) > 1 else Replicate()]),
    }
    if dist.get_world_size() == 4:
        mesh = mesh_of(-1, 2)
        found["replicated rows"] = mesh, lambda _: [Replicate(), Shard(0)]
        found["rows and columns"] = mesh, lambda shape: [Shard(0), Shard(len(shape) - 1)]
        found["strided"] = mesh, lambda _: [_StridedShard(0, split_factor=2), Shard(0)]
    return found


def whole(x):
    return x.full_tensor() if isinstance(x, DTensor) else x


def own_part(tensor, like):
    if not isinstance(like, DTensor):
        return tensor.clone()
    return distribute_tensor(tensor.detach().clone(), like.device_mesh, like.placements, src_data_rank=None)


def assert_same(optimizer, reference, gather=False):
    """Parameters, state and norm, to the bit."""
    found, expected = {}, {}
    params = ([x for group in each.param_groups for x in group["params"]] for each in (optimizer, reference))
    for i, (param, twin) in enumerate(zip(*params, strict=True)):
        ours, theirs = (
            {"param": x, **y.state.get(x, {})} for x, y in ((param, optimizer), (twin, reference))
        )
        assert ours.keys() == theirs.keys()
        for key, x in ours.items():
            name, is_local = f"{key} of {i}", isinstance(x, DTensor) and not gather
            found[name] = x.to_local() if is_local else whole(x)
            expected[name] = own_part(theirs[key], x).to_local() if is_local else theirs[key]
    if reference.grad_norm is not None:
        found["norm"], expected["norm"] = optimizer.grad_norm, reference.grad_norm
    for name, x in found.items():
        if not (x.dtype == expected[name].dtype and torch.equal(x, expected[name])):
            torch.testing.assert_close(
                {name: x}, {name: expected[name]}, rtol=0, atol=0, equal_nan=name == "norm"
            )


class Twins:
    def __init__(self, layout, name, options, dtype=torch.bfloat16, shapes=SHAPES):
        options = {"momentum": 0.9, **options} if name == "SGD" else options
        self._make = functools.partial(Peaks if name == "Peaks" else getattr(optim, name), lr=0.01, **options)
        self._generator, self._dtype = torch.Generator().manual_seed(0), dtype
        self.plain = torch.nn.ParameterList(map(self._random, shapes))
        self.reference = self._make(self.plain.parameters())
        self._spread(layout, [x.detach().clone() for x in self.plain])
        for optimizer in (self.optimizer, self.reference):
            getattr(optimizer, "train", lambda: None)()

    def start_afresh(self, layout):
        """With zeros and a new optimizer, which is not told to train."""
        self._spread(layout, [torch.zeros_like(x) for x in self.plain])

    def draw(self, idle=()):
        for i, (param, twin) in enumerate(self.pairs):
            twin.grad = None if i in idle else self._random(twin.shape)
            param.grad = None if i in idle else own_part(twin.grad, param)

    def take(self):
        torch.manual_seed(dist.get_rank())
        self.optimizer.step()
        self.reference.step()
        assert_same(self.optimizer, self.reference)

    def step(self, idle=()):
        self.draw(idle)
        self.take()

    def _random(self, shape):
        return torch.randn(shape, dtype=self._dtype, generator=self._generator)

    def _spread(self, layout, values):
        for i, x in enumerate(values[:-1] if layout else ()):
            mesh, placements_of = layout
            placements = placements_of(x.shape) if x.dim() else [Replicate()] * mesh.ndim
            values[i] = distribute_tensor(x, mesh, placements, src_data_rank=None)
        self.model = torch.nn.ParameterList(values)
        self.optimizer = self._make(self.model.parameters())
        self.pairs = list(zip(self.model, self.plain, strict=True))
