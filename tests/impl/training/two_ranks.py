"""The first rank has batches of 1 and 2, and the second has one of 4."""

import sys
from pathlib import Path

import torch
import torch.distributed as dist

from truestep.impl.training import Checkpoint, Loop, Module


class Sizes(Module):
    def training_step(self, batch, batch_idx):
        by_epoch = {"on_step": False, "on_epoch": True}
        self.log("size", len(batch), on_epoch=True, sync_dist=True)
        self.log("one", 1.0, **by_epoch, sync_dist=True)
        self.log("most", len(batch), **by_epoch, reduce_fx="max", sync_dist=True)
        self.log("local", dist.get_rank(), **by_epoch)
        if dist.get_rank():
            self.log("second only", 7, **by_epoch, sync_dist=True)


def main(rank):
    dist.init_process_group("gloo", Path("store").absolute().as_uri(), rank=rank, world_size=2)
    loop = Loop(Sizes(), callbacks=[Checkpoint("last.pt")], metrics_path="metrics.csv", log_every_n_steps=1)
    loop.train([torch.zeros(size) for size in ([4] if rank else [1, 2])], max_epochs=1)
    (resumed := Loop(Sizes())).load("last.pt")
    for each in (loop, resumed):
        assert [each.metrics.latest[name] for name in ("size", "one", "local")] == [3, 1, rank]
        assert each.tracker["train"].steps == 2 - rank
    dist.destroy_process_group()


if __name__ == "__main__":
    main(int(sys.argv[1]))
