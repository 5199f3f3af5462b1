"""Runs checks on gloo ranks, each against one process with plain tensors. Every rank writes what differs.

python ranks.py RANKS quick|deep [PART_OF_A_NAME ...]
"""

import copy
import datetime
import itertools
import json
import math
import sys
import traceback
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from sharded import EIGHT_BITS, KAHAN, STOCHASTIC, Twins, assert_same, layouts, mesh_of, own_part, whole
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_state_dict,
    set_model_state_dict,
    set_optimizer_state_dict,
    set_state_dict,
)
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Partial, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from truestep.impl import optim
from truestep.impl.optim.backends import gathered
from truestep.verify.optim.registry import ENTRIES

FUSED, FOREACH, CLIPS = {"fused": True}, {"foreach": True}, {"max_grad_norm": 1.0}
FORMATS = [EIGHT_BITS, STOCHASTIC, KAHAN, EIGHT_BITS | KAHAN, {"state_format": "bfloat16"}]
USUAL = EIGHT_BITS | STOCHASTIC | CLIPS | FUSED
QUICK, UNFUSED = ("NAdam", "SGD", "Muon"), ("Adafactor", "Muon", "SparseAdam")
SAVING = [
    [],
    ["flatten_optimizer_state_dict"],
    ["full_state_dict"],
    ["full_state_dict", "broadcast_from_rank0"],
]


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
        return [
            {k: whole(x) for k, x in {"param": p, **optimizer.state[p]}.items()} for p in model.parameters()
        ]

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


def same_bits(layout, name, options, dtype=torch.bfloat16):
    twins = Twins(layouts()[layout], name, options, dtype)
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
        policy = MixedPrecisionPolicy(
            torch.bfloat16, torch.float32 if wrapping == "mixed precision" else None
        )
        fully_shard(model, mesh=mesh_of(-1, 2) if wrapping == "HSDP" else mesh_of(-1), mp_policy=policy)
    ours, theirs = (optim.AdamW(x.parameters(), **options) for x in (model, plain))
    for step in range(3):
        torch.manual_seed(
            step + 10 * (0 if wrapping == "TP" else dist.get_rank() // (1 + ("TP" in wrapping)))
        )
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


def scaled_loss(layout, options):
    """As under a GradScaler, the step unscales the gradients in place."""
    twins = Twins(layouts()[layout], "AdamW", options)
    for optimizer in (twins.optimizer, twins.reference):
        optimizer.grad_scale, optimizer.found_inf = torch.tensor(4.0), torch.tensor(0.0)
    twins.step()
    assert all(torch.equal(whole(param.grad), twin.grad) for param, twin in twins.pairs)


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
    count = mesh_of(-1).get_group()._get_sequence_number_for_group
    before = count()
    twins.optimizer.step()
    assert count() - before == expected


def resumes(layout, name, options, how):
    how, twins = StateDictOptions(**dict.fromkeys(how, True)), Twins(layouts()[layout], name, options)
    twins.step()
    twins.step()
    if how.full_state_dict:
        saved = copy.deepcopy(get_state_dict(twins.model, twins.optimizer, options=how))
        model, state = ({}, {}) if how.broadcast_from_rank0 and dist.get_rank() else saved
        twins.start_afresh(layouts()[layout])
        set_model_state_dict(twins.model, model, options=how)
        set_optimizer_state_dict(twins.model, twins.optimizer, state, options=how)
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


def two_formats(saved_as, loaded_as):
    """torch merges a full checkpoint into the state that the optimizer has."""
    how = StateDictOptions(full_state_dict=True)
    first, second = (
        Twins(layouts()["rows"], "AdamW", x, shapes=[(4, 64)] * 2) for x in (saved_as, loaded_as)
    )
    first.step()
    _, state = get_state_dict(first.model, first.optimizer, options=how)
    with pytest.raises(ValueError, match="both in 8 bits and not"):
        set_optimizer_state_dict(second.model, second.optimizer, state, options=how)


def quick_cases():
    """Each is a check and its arguments. Few are fused, since each kernel must be compiled."""
    yield from trainings(lambda name: name in QUICK)
    for layout in layouts():
        yield same_bits, layout, "AdamW", USUAL
        yield same_bits, layout, "Peaks", KAHAN | {"state_format": "bfloat16"}
        yield same_bits, layout, "MuonAdamW", EIGHT_BITS | KAHAN | CLIPS | FOREACH
    yield same_bits, "columns", "Lamb", EIGHT_BITS | KAHAN
    yield wrapped, "FSDP2", USUAL
    yield partial_gradients, STOCHASTIC
    yield overflow_on_one_rank, USUAL
    yield one_rank_plans_again, "AdamW", USUAL
    yield collectives, "columns", STOCHASTIC, 0
    yield collectives, "rows", STOCHASTIC, 0
    yield collectives, "rows", EIGHT_BITS, 1
    yield two_formats, {}, EIGHT_BITS
    yield resumes, "rows", "AdamW", USUAL, SAVING[-1]
    yield resumes, "columns", "ScheduleFreeAdamW", KAHAN, SAVING[1]


def deep_cases():
    """The layouts take turns."""
    turns = itertools.cycle(layouts())
    yield from trainings(lambda name: name not in QUICK)
    steps = [("AdamW", x | CLIPS | flags) for x in FORMATS for flags in ({}, FOREACH, FUSED)]
    steps += [(x, y | FUSED) for x in ("Lamb", "Peaks", "SGD") for y in (EIGHT_BITS, STOCHASTIC, CLIPS)]
    steps += [(x, EIGHT_BITS | FOREACH) for x in ("StableAdamW", "CautiousAdamW", "Rprop", "AdEMAMix")]
    steps += [("AdamW", USUAL | {"capturable": True}), ("MuonAdamW", STOCHASTIC)]
    for name, options in steps:
        yield same_bits, next(turns), name, options
    for layout in ("rows", "columns"):
        yield scaled_loss, layout, STOCHASTIC | CLIPS | FUSED
    if dist.get_world_size() == 2:  # Triton's interpreter is slow.
        yield same_bits, "rows", "Peaks", EIGHT_BITS | STOCHASTIC | {"triton": True}
    for layout in layouts():
        yield same_bits, layout, "AdamW", EIGHT_BITS | CLIPS | FUSED, torch.complex64
        yield same_bits, layout, "Lamb", STOCHASTIC | FOREACH, torch.float16
    in_pairs = ["TP", "HSDP", "FSDP2 over TP"] if dist.get_world_size() % 2 == 0 else []
    for wrapping, options in itertools.product(["DDP", "mixed precision", *in_pairs], [USUAL, KAHAN]):
        yield wrapped, wrapping, options
    yield one_rank_plans_again, "Lamb", EIGHT_BITS
    yield one_rank_plans_again, "SGD", EIGHT_BITS | CLIPS
    yield two_formats, EIGHT_BITS, {"state_format": "float32"}
    others = [(x, EIGHT_BITS | FOREACH) for x in ("Peaks", "SGD", "MuonAdamW")]
    for name, options in [("AdamW", EIGHT_BITS | KAHAN), ("ScheduleFreeAdamW", KAHAN), *others]:
        yield reshards, name, options
        for how, layout in zip(SAVING, turns, strict=False):
            is_beyond_torch = layout == "strided" and how == [
                "full_state_dict"
            ]  # It scatters even shards only.
            yield resumes, "rows" if is_beyond_torch else layout, name, options, how
    for options in FORMATS:
        yield from_torch, next(turns), options


def trainings(is_wanted):
    fused = [(x.name, x.variants[0] | FUSED) for x in ENTRIES if x.name not in UNFUSED]
    others = [("NAdam", {}), ("AdamW", FOREACH), ("Adafactor", {}), ("Muon", FOREACH)]
    for wrapping, (name, options) in itertools.product(("DDP", "FSDP2"), fused + others):
        if is_wanted(name):
            yield training, name, options, wrapping


def main(rank, ranks, depth, wanted):
    torch.set_num_threads(1)
    store, patience = Path("store").absolute().as_uri(), datetime.timedelta(seconds=120)
    dist.init_process_group("gloo", init_method=store, rank=rank, world_size=ranks, timeout=patience)
    found = {}
    for check, *arguments in {"quick": quick_cases, "deep": deep_cases}[depth]():
        name = f"{check.__name__} {arguments}"
        if not wanted or any(part in name for part in wanted):
            try:
                found[name] = check(*arguments)
            except (Exception, pytest.fail.Exception):
                found[name] = traceback.format_exc()
            Path(f"{rank}.json").write_text(json.dumps(found))  # A later check may end the process.
    dist.destroy_process_group()


if __name__ == "__main__":
    # Forking saves the other ranks their imports.
    count, depth, *wanted = sys.argv[1:]
    torch.multiprocessing.start_processes(main, (int(count), depth, wanted), int(count), start_method="fork")
