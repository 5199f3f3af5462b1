"""Runs checks on gloo ranks, each against one process with plain tensors. Every rank writes what differs.

python ranks.py RANKS quick|deep [PART_OF_A_NAME ...]
"""

import copy
import datetime
import functools
import itertools
import json
import math
import sys
import traceback
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Partial, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from sharded import EIGHT_BITS, KAHAN, STOCHASTIC, Twins, assert_same, layouts, mesh_of, own_part, whole
from truestep.impl import optim
from truestep.impl.optim.backends import gathered
from truestep.verify.optim.registry import ENTRIES

FUSED, FOREACH, CLIPS = {"fused": True}, {"foreach": True}, {"max_grad_norm": 1.0}
FORMATS = [EIGHT_BITS, STOCHASTIC, KAHAN, EIGHT_BITS | KAHAN, {"state_format": "bfloat16"}]
QUICK = ("NAdam", "SGD", "Muon")


def training(name, options, wrapping):
    """The ranks share out each batch, so they round differently from one process. It resumes half way."""

    def make(wrapping):
        torch.manual_seed(0)
        layers = [torch.nn.Linear(*size, bias=name != "Muon") for size in ((4, 5), (5, 5), (5, 5), (5, 1))]
        model = torch.nn.Sequential(*layers).double()
        if wrapping == "DDP":
            model = torch.nn.parallel.DistributedDataParallel(model)
        elif wrapping == "FSDP2":
            fully_shard(model, mesh=mesh_of(-1))
            assert layers[-1].weight.to_local().numel() == 5 * (dist.get_rank() == 0)
        return model, getattr(optim, name)(model.parameters(), **copy.copy(options))

    def train(model, optimizer, batches):
        getattr(optimizer, "train", lambda: None)()
        for batch in batches:
            model(batch).sin().mean().backward()
            optimizer.step()
            optimizer.zero_grad()

    def contents(model, optimizer):
        return [{k: whole(x) for k, x in {"param": p, **optimizer.state[p]}.items()} for p in model.parameters()]

    batches = torch.randn(4, 12, 4, dtype=torch.float64, generator=torch.Generator().manual_seed(1))
    own = batches.chunk(dist.get_world_size(), dim=1)[dist.get_rank()]
    train(*(alone := make(None)), batches)
    train(*(first := make(wrapping)), own[:2])
    load(save(*first), *(second := make(wrapping)))
    train(*second, own[2:])
    torch.testing.assert_close(contents(*second), contents(*alone))


_folders = (f"checkpoint-{i}" for i in itertools.count())


def save(model, optimizer, how=None, folder=None, **group):
    saved = dict(zip("mo", get_state_dict(model, optimizer, options=how), strict=True))
    dcp.save(saved, checkpoint_id=(folder := folder or next(_folders)), **group)
    return folder


def load(folder, model, optimizer, how=None, template=None, **group):
    loaded = dict(zip("mo", get_state_dict(model, template or optimizer, options=how), strict=True))
    dcp.load(loaded, checkpoint_id=folder, **group)
    set_state_dict(model, optimizer, model_state_dict=loaded["m"], optim_state_dict=loaded["o"], options=how)


def same_bits(layout, name, options, **kind):
    twins = Twins(layouts()[layout], name, options, **kind)
    twins.step()
    twins.step(idle=(0, 3))
    with mock.patch.object(gathered, "PORTION", 700):
        twins.step()


def wrapped(wrapping, options):
    """torch shards the model and makes its gradients, and a plain copy is given the same ones."""
    torch.manual_seed(0)
    sizes = itertools.pairwise((64, 256, 6, 10, 1))
    model = torch.nn.Sequential(*(torch.nn.Linear(*size) for size in sizes))
    model.to(torch.float32 if wrapping == "mixed precision" else torch.bfloat16)
    plain, plan = copy.deepcopy(model), {"0": ColwiseParallel(), "1": RowwiseParallel()}
    if wrapping == "DDP":
        model = torch.nn.parallel.DistributedDataParallel(model)
    elif wrapping == "TP":
        parallelize_module(model, mesh_of(-1), plan)
    elif wrapping == "FSDP2 over TP":
        fully_shard(parallelize_module(model, mesh_of(-1, 2)["b"], plan), mesh=mesh_of(-1, 2)["a"])
    else:
        policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32 if wrapping == "mixed precision" else None)
        fully_shard(model, mesh=mesh_of(-1, 2) if wrapping == "HSDP" else mesh_of(-1), mp_policy=policy)
    ours, theirs = (optim.AdamW(x.parameters(), **options) for x in (model, plain))
    for step in range(3):
        torch.manual_seed(step + 10 * (0 if wrapping == "TP" else dist.get_rank() // (1 + ("TP" in wrapping))))
        model(torch.randn(3, 64).bfloat16()).float().sin().sum().backward()
        for param, twin in zip(model.parameters(), plain.parameters(), strict=True):
            twin.grad = whole(param.grad).clone()
        torch.manual_seed(dist.get_rank())
        for optimizer in (ours, theirs):
            optimizer.step()
            optimizer.zero_grad()
    assert_same(ours, theirs, gather=True)


def partial_gradients(options):
    twins = Twins(layouts()["rows"], "Lamb", options)
    for _ in range(2):
        twins.draw()
        for i, (param, twin) in enumerate(twins.pairs):
            if isinstance(param, DTensor):
                part = twin.grad * (dist.get_rank() == i % dist.get_world_size())
                param.grad = DTensor.from_local(part, param.device_mesh, [Partial()])
        twins.take()


def overflow_on_one_rank(options):
    twins = Twins(layouts()["rows"], "AdamW", options)
    for value in (math.inf, None, math.nan, None):
        twins.draw()
        if value:
            param, twin = twins.pairs[0]
            twin.grad[-1, -1] = value
            param.grad = own_part(twin.grad, param)
        twins.take()
    assert [int(x["step"]) for x in twins.optimizer.state.values()] == [2] * len(twins.pairs)


def one_rank_plans_again(name, options):
    twins = Twins(layouts()["rows"], name, options)
    twins.step()
    for index, idle in enumerate([(), (0,), (0, 1), ()]):
        if dist.get_rank() == index % 2 and not idle:  # It keeps the other members, and traces this one anew.
            state = twins.optimizer.state[twins.pairs[index][0]]
            state |= {key: x.clone() for key, x in state.items()}
        elif dist.get_rank() == index % 2:  # It forgets those that are idle too.
            twins.optimizer._plans.clear()
        twins.step(idle=idle)


def collectives(layout, options, expected):
    twins = Twins(layouts()[layout], "AdamW", options)
    twins.step()
    twins.draw()
    with torch.profiler.profile() as profile:
        twins.optimizer.step()
    calls = [x.name for x in profile.events() if x.name.startswith("c10d::")]
    assert len(calls) == expected, calls


def resumes(layout, name, options, how):
    how, twins = StateDictOptions(**dict.fromkeys(how, True)), Twins(layouts()[layout], name, options)
    twins.step()
    twins.step()
    if how.full_state_dict:
        saved = copy.deepcopy(get_state_dict(twins.model, twins.optimizer, options=how))
        model, state = ({}, {}) if how.broadcast_from_rank0 and dist.get_rank() else saved
        twins.start_afresh(layouts()[layout])
        set_state_dict(
            twins.model, twins.optimizer, model_state_dict=model, optim_state_dict=state, options=how
        )
    else:
        folder = save(twins.model, twins.optimizer, how)
        twins.start_afresh(layouts()[layout])
        load(folder, twins.model, twins.optimizer, how)
    twins.step()


def reshards(name, options):
    """From two ranks to all of them by columns, and then to one process."""
    first, folder = dist.device_mesh.DeviceMesh("cpu", [0, 1]), next(_folders)
    twins = Twins(None if dist.get_rank() > 1 else (first, lambda _: [Shard(0)]), name, options)
    twins.step()
    if dist.get_rank() < 2:
        save(twins.model, twins.optimizer, folder=folder, process_group=first.get_group())
    dist.barrier()
    for layout in ("rows", "columns", None):
        twins.start_afresh(layouts().get(layout))
        load(folder, twins.model, twins.optimizer)
        twins.step()
        folder = save(twins.model, twins.optimizer)


def from_torch(layout, options):
    """The checkpoint is read into what torch's class asks for, since 8-bit state has other keys."""
    twins = Twins(layouts()[layout], "AdamW", options)
    theirs = torch.optim.AdamW(twins.plain.parameters())
    twins.draw()
    theirs.step()
    twins.model.zero_grad()
    template = torch.optim.AdamW(twins.model.parameters())
    load(save(twins.plain, theirs), twins.model, template)
    load(save(twins.model, template), twins.model, twins.optimizer, template=template)
    twins.reference.load_state_dict(theirs.state_dict())
    assert_same(twins.optimizer, twins.reference)
    twins.step()
    for optimizer in (twins.optimizer, twins.reference):
        optimizer.param_groups[0]["state_format"] = "float32" if options == EIGHT_BITS else "8bit"
    twins.step()


def cases(deep):
    """Each is a check and its arguments. The quick ones compile two kernels."""
    ranks = dist.get_world_size()
    plain = [(x.name, {**x.variants[0], **FUSED}) for x in ENTRIES if x.name not in ("SparseAdam", "Muon")]
    plain += [("NAdam", {}), ("AdamW", FOREACH), ("Adafactor", {}), ("Muon", FOREACH)]
    for wrapping, (name, options) in itertools.product(("DDP", "FSDP2"), plain):
        if deep or name in QUICK:
            yield training, name, options, wrapping
    main = EIGHT_BITS | STOCHASTIC | CLIPS | FUSED
    others = [
        ("AdamW", STOCHASTIC | FOREACH),
        ("Lamb", EIGHT_BITS | KAHAN),
        ("Peaks", KAHAN | {"state_format": "bfloat16"}),
        ("MuonAdamW", EIGHT_BITS | KAHAN | CLIPS | FOREACH),
    ]
    if deep:
        others += [("AdamW", x | CLIPS | flags) for x in FORMATS for flags in ({}, FOREACH, FUSED)]
        others += [(x, y | FUSED) for x in ("Lamb", "Peaks", "SGD") for y in (EIGHT_BITS, STOCHASTIC, CLIPS)]
        others += [(x, EIGHT_BITS | FOREACH) for x in ("StableAdamW", "CautiousAdamW", "Rprop", "AdEMAMix")]
        others += [("ScheduleFreeAdamW", KAHAN), ("AdamW", main | {"capturable": True})]
    for layout, (name, options) in itertools.product(layouts(), [("AdamW", main), *others]):
        yield same_bits, layout, name, options
    for layout in layouts() if deep else ():
        yield functools.partial(same_bits, dtype=torch.complex64), layout, "AdamW", EIGHT_BITS | CLIPS | FUSED
        yield functools.partial(same_bits, dtype=torch.float16), layout, "AdamW", EIGHT_BITS | KAHAN | FOREACH
    wrappings = ["FSDP2", "DDP", "mixed precision", *["TP", "HSDP", "FSDP2 over TP"] * (ranks % 2 == 0)]
    for wrapping, options in itertools.product(wrappings, [EIGHT_BITS | STOCHASTIC | CLIPS, *[KAHAN] * deep]):
        yield wrapped, wrapping, options
    yield partial_gradients, EIGHT_BITS
    yield overflow_on_one_rank, main
    yield one_rank_plans_again, "Lamb", EIGHT_BITS
    yield one_rank_plans_again, "AdamW", main
    yield collectives, "columns", STOCHASTIC, 0
    yield collectives, "rows", STOCHASTIC, 0
    yield collectives, "rows", EIGHT_BITS, 1
    saving = [("AdamW", EIGHT_BITS | KAHAN), ("ScheduleFreeAdamW", KAHAN)]
    saving += [("Peaks", EIGHT_BITS), ("SGD", EIGHT_BITS), ("MuonAdamW", EIGHT_BITS | FOREACH)] * deep
    ways = [[], ["flatten_optimizer_state_dict"], ["full_state_dict"]]
    ways.append(["full_state_dict", "broadcast_from_rank0"])
    for name, options in saving:
        yield reshards, name, options
        for layout, how in itertools.product(layouts() if deep else ["rows"], ways):
            if deep or name == "AdamW":
                yield resumes, layout, name, options, how
    for layout, options in itertools.product(layouts(), FORMATS) if deep else [("rows", EIGHT_BITS)]:
        yield from_torch, layout, options


def main(rank, ranks, depth, wanted):
    torch.set_num_threads(1)
    store, patience = Path("store").absolute().as_uri(), datetime.timedelta(seconds=120)
    dist.init_process_group("gloo", init_method=store, rank=rank, world_size=ranks, timeout=patience)
    found = {}
    for check, *arguments in cases(depth == "deep"):
        name = f"{getattr(check, '__name__', check)} {arguments}"
        if not wanted or any(part in name for part in wanted):
            try:
                found[name] = check(*arguments)
            except Exception:
                found[name] = traceback.format_exc()
            Path(f"{rank}.json").write_text(json.dumps(found))
    dist.destroy_process_group()


if __name__ == "__main__":
    # Forking saves the other ranks their imports.
    count, depth, *wanted = sys.argv[1:]
    torch.multiprocessing.start_processes(main, (int(count), depth, wanted), int(count), start_method="fork")
