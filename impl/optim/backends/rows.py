"""The back end for sparse gradients: the loop, on only the elements that a gradient lists."""

import torch

from truestep.impl.compiler import eager
from truestep.impl.optim.backends.base import Backend, Lists, Scalars
from truestep.impl.tensors import real


class Rows(Backend):
    takes_sparse = True
    mixes_dtypes = True

    def prepare(self, lists: Lists) -> Lists:
        wide = self.compute_dtype.to_complex() if lists["param"][0].is_complex() else self.compute_dtype
        # A rule is not linear, so the entries for one element are added up first.
        return {**lists, "grad": [grad.to(wide).coalesce() for grad in lists["grad"]]}

    def step(self, lists: Lists, scalars: Scalars) -> None:
        for i, (grad, row) in enumerate(zip(lists["grad"], scalars.which, strict=True)):
            indices = grad.indices()
            # A leading axis of one gives the entries theirs, even with no sparse dimension.
            where = (indices.new_zeros(indices.shape[1]), *indices)
            whole = {name: column[i].unsqueeze(0) for name, column in lists.items() if name != "grad"}
            inputs = {name: real(tensor[where].to(grad.dtype)) for name, tensor in whole.items()}
            new = eager.run(self.program, {**inputs, "grad": real(grad.values())}, scalars.rows[row])
            for name in new.keys() - {"grad"}:
                value = torch.view_as_complex(new[name].contiguous()) if grad.is_complex() else new[name]
                whole[name][where] = value.to(whole[name].dtype)
