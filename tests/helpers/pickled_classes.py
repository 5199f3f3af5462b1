"""A user's classes, which the pickles in tests/impl/data name. Neither they nor this file may be renamed."""

import torch

from truestep.impl import optim, training


@optim.from_rule(lr=0.25, betas=(0.5, 0.75))
def Averaged(param, grad, state, h):
    mean = state["mean"].lerp(grad, 1 - h.betas[0])
    scale = state.scalar("scale", 1) * h.betas[1]
    return {"mean": mean, "scale": scale, "param": param - h.lr * scale * mean / h.step}


class Scale(training.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(()))

    def configure_optimizers(self):
        return optim.SGD(self.parameters(), lr=0.25)

    def training_step(self, batch, batch_idx):
        self.manual_backward(self.weight * batch)
        self.optimizers().step()
        self.optimizers().zero_grad()
