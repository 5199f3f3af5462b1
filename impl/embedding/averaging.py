"""Refuses an `AveragedModel` that would copy the tables, as it does other buffers, and not average them.

It has no hook for the modules inside it, so its `update_parameters` is wrapped.
"""

import functools

from torch import nn
from torch.optim.swa_utils import AveragedModel

from truestep.impl.embedding.module import TableBatchedEmbedding
from truestep.impl.errors import StepRefused

_original = AveragedModel.update_parameters


@functools.wraps(_original)
def _update_parameters(self: AveragedModel, model: nn.Module) -> None:
    if not self.use_buffers and any(
        isinstance(x, TableBatchedEmbedding) and x.trainable.requires_grad for x in model.modules()
    ):
        raise StepRefused(
            "The tables of a TableBatchedEmbedding are buffers, which this AveragedModel would copy and not "
            "average. Build it with use_buffers=True."
        )
    _original(self, model)


AveragedModel.update_parameters = _update_parameters  # type: ignore[method-assign]
