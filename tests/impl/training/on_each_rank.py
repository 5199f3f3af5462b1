"""What every rank of a gloo group runs. The arguments are the scenario, the rank and their count."""

import csv
import datetime
import itertools
import random
import sys
import warnings
from fractions import Fraction
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from truestep.impl.training import Checkpoint, Loop, MetricLog, Module, PhaseTracker, roll_call


class Scripted(Module):
    """A batch is its samples and the names under which to log their mean."""

    def training_step(self, batch, batch_idx):
        samples, names = batch
        if "in lockstep" in names:
            dist.all_reduce(torch.ones(1))
        for name in names:
            self.log(name, samples.mean(), on_step=True, on_epoch=True, sync_dist=name.startswith("shared"))

    validation_step = training_step


def batch(size, value, *names):
    return torch.full((size,), float(value)), names


def rows(path):
    table = csv.DictReader(Path(path).read_text().splitlines()) if Path(path).exists() else ()
    return [{name: float(x) for name, x in row.items() if x} for row in table]


def unequal_batches(rank):
    batches = [batch(4, 4, "shared", "own")] if rank else [batch(x, x, "shared", "own") for x in (1, 2)]
    loop = Loop(Scripted(), callbacks=[Checkpoint("last.pt")], metrics_path="a.csv", log_every_n_steps=1)
    loop.train(batches, max_epochs=1)
    (resumed := Loop(Scripted())).load("last.pt")
    for each in (loop, resumed):
        assert [each.metrics.latest[name] for name in ("shared", "own")] == [3, 4 if rank else 5 / 3]
        assert each.tracker["train"].steps == 2 - rank
    assert Path("a.csv").read_text().splitlines() == [
        "epoch,own_epoch,own_step,shared_epoch,shared_step,step",
        "0,,1.0,,3.4,0",
        "0,,2.0,,2.0,1",
        f"0,{5 / 3},,3.0,,1",
    ]
    for silent in (0, 1):  # Between two rows the ranks meet in a collective of their own, as under DDP.
        names = ["in lockstep"] + ["shared"] * (rank != silent)
        (loop := Loop(Scripted(), log_every_n_steps=1)).train([batch(1, 7, *names)] * 3, max_epochs=1)
        assert loop.metrics.latest["shared"] == 7


def mean(batches):
    return float(sum(Fraction(x.sum().item()) for x, _ in batches) / sum(len(x) for x, _ in batches))


def expected_rows(epochs, every):
    """Of one process that sees all ranks' batches of a step at once. Rows are those of rank 0's steps."""
    found, steps = [], 0
    for ranks in epochs:
        latest, whole = {}, {}
        for index in range(max(map(len, ranks))):
            for name in ("shared a", "shared b"):
                if logged := [x[index] for x in ranks if index < len(x) and name in x[index][1]]:
                    latest[f"{name}_step"] = mean(logged)
                    whole.setdefault(f"{name}_epoch", []).extend(logged)
            steps += index < len(ranks[0])
            if index < len(ranks[0]) and steps % every == 0:
                found.append(dict(latest))
        found.append({name: mean(x) for name, x in whole.items()})
    return [row for row in found if row]


def generated_runs(rank, seeds=5):
    """Each rank has its own number of batches in each epoch, and logs any of the names or none."""
    for seed in range(seeds):
        draw = random.Random(seed)

        def batches(draw=draw):
            names = draw.sample(["shared a", "shared b"], draw.randint(0, 2))
            sizes = [draw.randint(1, 5) for _ in range(draw.randint(0, 4))]
            return [batch(n, draw.randint(0, 9), *(x for x in names if draw.random() < 0.7)) for n in sizes]

        epochs = [[batches() for _ in range(dist.get_world_size())] for _ in range(4)]
        loop = Loop(Scripted(), metrics_path=f"{seed}.csv", log_every_n_steps=(every := draw.randint(1, 3)))
        for number, ranks in enumerate(epochs[:3], 1):
            loop.train(ranks[rank], max_epochs=number)
        if rank == 0:
            found = [{k: x for k, x in row.items() if k.startswith("shared")} for row in rows(f"{seed}.csv")]
            assert found == (expected := expected_rows(epochs[:3], every)), (seed, found, expected)
        assert [x for x in [loop.evaluate(epochs[3][rank])] if x] == expected_rows(epochs[3:], 100), seed


def more_generated_runs(rank):
    generated_runs(rank, 25)


def one_rank_alone(rank):
    """Without sync_dist, the other ranks need no log. Nor does such a log disturb a later one."""
    for makers, (logging, expected) in itertools.product((1, 2), (((0, 1), 0.5), ((0,), 0), ((1,), 1))):
        roll_call.PATIENCE, loop = 0.05, Loop(Scripted()) if rank < makers else None
        dist.barrier()
        if rank == 0:
            assert loop.evaluate([batch(1, 5, "own")] * 3) == {"own_epoch": 5}
        dist.barrier()
        roll_call.PATIENCE = 30
        batches = [batch(1, rank, "shared")] * 2 if rank in logging else []
        assert Loop(Scripted()).evaluate(batches) == {"shared_epoch": expected}


def mistakes(rank):
    metrics = MetricLog(tracker := PhaseTracker("evaluate"))
    with tracker.in_phase("evaluate"):
        with tracker.in_step(["some", "text"]), pytest.raises(ValueError, match="Give batch_size"):
            metrics.log("x", 1, on_step=True, on_epoch=False, sync_dist=True)
        metrics.log("x", 1, sync_dist=bool(rank))
        with pytest.raises(ValueError, match="sync_dist=False, and another with True"):
            tracker.end_epoch()
    roll_call.PATIENCE, loop = 0.05, Loop(Scripted())
    if rank == 0:
        loop.evaluate([])
    dist.barrier()
    if rank == 1:
        with pytest.raises(RuntimeError, match=r"Rank 0 has gone past.*group="):
            loop.evaluate([batch(1, 1, "shared")])


def saving(rank):
    """A save that falls due when a rank has run out of batches is made at the end of the epoch."""
    batches, saved = [batch(1, x + rank, "shared") for x in range(3 if rank else 5)], []

    class Watching:
        def on_train_step_start(self, loop):
            if rank == 0 and Path("last.pt").exists():
                saved.append(
                    tuple(x["tracker"]["progress"]["train"][1] for x in torch.load("last.pt")["ranks"])
                )

    callbacks = [Checkpoint("last.pt", every_n_steps=2, every_n_epochs=None), Watching()]
    (loop := Loop(Scripted(), callbacks=callbacks, log_every_n_steps=3)).train(batches, max_epochs=2)
    assert rank or list(dict.fromkeys(saved)) == [(2, 2), (5, 3), (6, 4), (8, 6)]
    Path("in_the_way").touch()
    with pytest.raises((OSError, RuntimeError), match="in_the_way"):
        loop.save("in_the_way/last.pt")
    before, loop = Path("last.pt").read_bytes(), Loop(Scripted())
    roll_call.PATIENCE = 0.05
    if rank == 1:
        with pytest.raises(TypeError):
            loop.train([None], max_epochs=1)
    with pytest.raises(RuntimeError, match=r"last\.pt was not written"):
        loop.save("last.pt")
    assert Path("last.pt").read_bytes() == before


if __name__ == "__main__":
    rank, count = map(int, sys.argv[2:])
    store, limit = Path("store").absolute().as_uri(), datetime.timedelta(seconds=60)
    dist.init_process_group("gloo", store, limit, count, rank)
    warnings.filterwarnings("ignore", "An epoch had no batch")
    roll_call.PATIENCE = 60  # However busy the machine is.
    globals()[sys.argv[1]](rank)
    dist.barrier()
    dist.destroy_process_group()
