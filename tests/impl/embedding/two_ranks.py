"""Run by test_distributed.py. Each rank compares its model with one that has seen both batches."""

import contextlib
import copy
import datetime
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from embedding_twins import assert_alike, batch, optimizer_of_tables, twins
from torch import tensor
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from truestep.impl.embedding import EmbeddingOptimizer, TableBatchedEmbedding
from truestep.impl.errors import StepRefused

RANKS = (0, 1)
BATCHES = [(None, batch(1)), (batch(2), batch(3, size=3)), (batch(4), batch(5, size=0)), (None, None)]
"""For each step, each rank's. None stands for no lookup."""


def trains_as_one_process(rank, deferred=False, reentrant=None, copied=False, batches=BATCHES, **options):
    ours, theirs = twins()
    ours.tables.weights[0].add_(rank)
    ours.tables.lr += rank
    wrapper = DistributedDataParallel(ours, **options)
    if copied:
        ours = (wrapper := copy.deepcopy(wrapper)).module
    optimizers = [optimizer_of_tables(model) for model in ([theirs, ours] if deferred else [theirs])]
    for inputs in batches:
        loss = wrapper(inputs[rank], True, reentrant)
        with torch.no_grad():
            wrapper(batch(9))
        ours.zero_grad()
        loss.backward()
        theirs.zero_grad()
        (sum(theirs(x, True) for x in inputs) / 2).backward()
        for optimizer in optimizers:
            optimizer.step()
        assert_alike(ours, theirs)


def in_backward(rank):
    trains_as_one_process(rank)


def deferred(rank):
    trains_as_one_process(rank, deferred=True, gradient_as_bucket_view=True)


def unused_parameters(rank):
    trains_as_one_process(rank, deferred=True, find_unused_parameters=True)


def no_broadcast_of_buffers(rank):
    trains_as_one_process(rank, broadcast_buffers=False)


def static_graph_and_checkpoint(rank):
    trains_as_one_process(rank, reentrant=True, static_graph=True)


def copy_of_the_wrapper(rank):
    trains_as_one_process(rank, copied=True)


def tables_alone(rank):
    for deferred in (False, True):
        tables = TableBatchedEmbedding([(2, 1)], lr=1.0, fused=False)
        tables.weights[0].zero_()
        wrapper = DistributedDataParallel(tables, find_unused_parameters=deferred)
        optimizer = EmbeddingOptimizer(wrapper) if deferred else torch.optim.SGD(wrapper.parameters())
        for _ in range(5):
            optimizer.zero_grad()
            wrapper(tensor([rank]), tensor([0, 1])).sum().backward()
            optimizer.step()
        assert tables.weights[0].tolist() == [[-2.5], [-2.5]]


def accumulation_scaling_and_clipping(rank):
    ours, theirs = twins()
    wrapper, scaler = DistributedDataParallel(ours), torch.amp.GradScaler("cpu")
    optimizer, reference = EmbeddingOptimizer(wrapper), optimizer_of_tables(theirs)
    for overflow in (False, True, False):
        for model in (ours, theirs):
            model.zero_grad()
        for number, inputs in enumerate(BATCHES):
            with wrapper.no_sync() if number in (0, 2) else contextlib.nullcontext():
                factor = torch.inf if overflow and rank else 1
                scaler.scale(wrapper(inputs[rank]) * factor).backward()
            (sum(map(theirs, inputs)) / 2).backward()
        scaler.unscale_(optimizer)
        norms = [torch.nn.utils.clip_grad_norm_(model.tables.parameters(), 1) for model in (ours, theirs)]
        scaler.step(optimizer)
        scaler.update()
        if not overflow:
            torch.testing.assert_close(*norms)
            reference.step()
        torch.testing.assert_close(list(ours.tables.weights), theirs.tables.weights)


def stochastic_rounding(rank):
    tables = TableBatchedEmbedding([(2, 50)], seed=rank, dtype=torch.bfloat16, fused=False)
    wrapper = DistributedDataParallel(tables)
    wrapper(tensor([rank]), tensor([0, 1])).sum().backward()
    dist.all_gather(both := [torch.empty(2, 50) for _ in RANKS], tables.weights[0].float())
    assert torch.equal(*both)


def refusals_come_on_every_rank(rank):
    ours, theirs = twins()
    wrapper = DistributedDataParallel(ours)
    with pytest.raises(StepRefused, match="infinity or a NaN"):
        (wrapper(batch(1)) * (torch.nan if rank else 1)).backward()
    with pytest.raises(StepRefused, match="GradScaler"):
        torch.amp.GradScaler("cpu").scale(wrapper(BATCHES[0][rank])).backward()
    with pytest.raises(StepRefused, match=r"no_sync.*EmbeddingOptimizer"), wrapper.no_sync():
        wrapper(batch(1)).backward()
    wrapper(None).backward()
    with pytest.raises(StepRefused, match="no forward call of the wrapper"):
        ours(batch(1)).backward()
    optimizer = EmbeddingOptimizer(ours)
    with wrapper.no_sync():
        wrapper(batch(1)).backward()
    with pytest.raises(StepRefused, match="not exchanged"):
        optimizer.step()
    with pytest.raises(StepRefused, match="same number of batches"), wrapper.join():
        wrapper(batch(1))
    torch.testing.assert_close(list(ours.tables.weights), theirs.tables.weights)


def tables_that_stay_on_their_rank(rank):
    own_group = [dist.new_group([each]) for each in RANKS][rank]

    def ignored(model):
        DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(model, ["tables.trainable"])
        return DistributedDataParallel(model)

    for wrap in (lambda x: x, lambda x: DistributedDataParallel(x, process_group=own_group), ignored):
        ours, theirs = twins()
        wrapper = wrap(ours)
        for model in (wrapper, theirs):
            model(batch(rank)).backward()
        optimizer_of_tables(theirs).step()
        wrapper(None)
        torch.testing.assert_close(list(ours.tables.weights), theirs.tables.weights)


def reduced_by_hand(rank):
    EmbeddingOptimizer(model := twins()[0])
    model(batch(rank)).backward()
    flat = torch.cat([x.grad.view(-1) for x in model.parameters()])
    for gradient in (model.tables.trainable.grad.data, flat / 2):
        with pytest.raises(StepRefused, match="Wrap the model in DistributedDataParallel"):
            dist.all_reduce(gradient)


def sharded(rank):
    model = twins()[0]
    model.gain = torch.nn.Parameter(model.gain.detach().view(1))  # FSDP takes no scalars.
    fully_shard(model, mesh=dist.init_device_mesh("cpu", (2,)))
    with pytest.raises(StepRefused, match="FSDP"):
        model(batch(rank))


def main(rank, folder, names):
    torch.set_num_threads(1)
    patience = datetime.timedelta(seconds=100)
    dist.init_process_group("gloo", (folder / "store").as_uri(), patience, world_size=2, rank=rank)
    for name in names:
        globals()[name](rank)
        print(f"{name} passed on rank {rank}", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    import torch._dynamo  # DistributedDataParallel imports it. Forking then saves the second rank that time.

    torch.multiprocessing.start_processes(main, (Path.cwd(), sys.argv[1:]), nprocs=2, start_method="fork")
