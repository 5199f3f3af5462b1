"""Trains into a folder, from its checkpoint if there is one, and is killed where the second argument says."""

import os
import signal
import sys
from pathlib import Path

import torch

from truestep.impl import files
from truestep.impl.training import Checkpoint, Loop, Module


def die_if(place, step):
    if (sys.argv[2], loop.tracker["train"].steps) == (place, step):
        os.kill(os.getpid(), signal.SIGKILL)


def flush(path):
    if path.suffix == ".partial":
        die_if("checkpoint" if "last" in path.name else "new column", 9 if "last" in path.name else 8)


class Noise(Module):
    def training_step(self, batch, batch_idx):
        die_if("row", 11)
        self.log("noise", batch.sum() + torch.rand(()), on_epoch=True)
        if self.loop.tracker.step >= 7:
            self.log("late", 1)


files.flush = flush
for folder in map(Path, (sys.argv[1], "whole")):
    torch.manual_seed(0)
    saving = Checkpoint(folder / "last.pt", every_n_steps=3)
    loop = Loop(Noise(), callbacks=[saving], metrics_path=folder / "metrics.csv", log_every_n_steps=1)
    if folder.name != "whole" and sys.argv[2] == "nowhere":
        loop.load(saving.path)
    loop.train(torch.utils.data.DataLoader(torch.arange(5.0), shuffle=True), max_epochs=3)
