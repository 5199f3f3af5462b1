"""Trains the named optimizers on two gloo ranks and on one process. Each rank writes what differs."""

import copy
import itertools
import json
import sys
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from truestep.impl import optim
from truestep.verify.optim.registry import ENTRIES

OPTIMIZERS = [(x.name, {**x.variants[0], "fused": True}) for x in ENTRIES]
OPTIMIZERS += [("NAdam", {}), ("AdamW", {"foreach": True}), ("Adafactor", {}), ("Muon", {"foreach": True})]


def make(name, options, wrapping):
    """The last layer has one row, so under FSDP2 the second rank's shard of it is empty."""
    torch.manual_seed(0)
    layers = [torch.nn.Linear(*size, bias=name != "Muon") for size in ((4, 5), (5, 5), (5, 5), (5, 1))]
    model = torch.nn.Sequential(*layers).double()
    if wrapping == "DDP":
        model = torch.nn.parallel.DistributedDataParallel(model)
    elif wrapping == "FSDP2":
        fully_shard(model, mesh=init_device_mesh("cpu", (2,)))
        assert layers[-1].weight.to_local().numel() == 5 * (dist.get_rank() == 0)
    return model, getattr(optim, name)(model.parameters(), **options)


def train(model, optimizer, batches):
    for batch in batches:
        model(batch).sin().mean().backward()
        optimizer.step()
        optimizer.zero_grad()


def gathered(model, optimizer):
    def whole(x):
        return x.full_tensor() if hasattr(x, "full_tensor") else x

    return [{k: whole(x) for k, x in {"param": p, **optimizer.state[p]}.items()} for p in model.parameters()]


def difference(name, options, wrapping, folder):
    batches = torch.randn(4, 6, 4, dtype=torch.float64, generator=torch.Generator().manual_seed(1))
    own = batches.chunk(2, dim=1)[dist.get_rank()]
    train(*(alone := make(name, options, None)), batches)
    train(*(first := make(name, options, wrapping)), own[:2])
    dcp.save(dict(zip("mo", get_state_dict(*first), strict=True)), checkpoint_id=folder)
    second = make(name, copy.copy(options), wrapping)
    dcp.load(loaded := dict(zip("mo", get_state_dict(*second), strict=True)), checkpoint_id=folder)
    set_state_dict(*second, model_state_dict=loaded["m"], optim_state_dict=loaded["o"])
    train(*second, own[2:])
    try:
        torch.testing.assert_close(gathered(*second), gathered(*alone))
    except AssertionError as error:
        return str(error)
    return None


def main(rank, folder, names):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", init_method=(folder / "store").as_uri(), rank=rank, world_size=2)
    found = {
        f"{wrapping} {name} {options}": difference(name, options, wrapping, folder / str(i))
        for i, (wrapping, (name, options)) in enumerate(itertools.product(("DDP", "FSDP2"), OPTIMIZERS))
        if name in names
    }
    dist.destroy_process_group()
    (folder / f"{rank}.json").write_text(json.dumps(found))


if __name__ == "__main__":
    # Forking saves the second rank its imports.
    torch.multiprocessing.start_processes(main, (Path.cwd(), sys.argv[1:]), nprocs=2, start_method="fork")
