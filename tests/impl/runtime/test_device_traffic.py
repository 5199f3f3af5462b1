"""What a step sends between the host and a device. The meta device stands in for a GPU; no kernel runs."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from truestep.impl import optim
from truestep.impl.optim import choice
from truestep.impl.optim.backends import fused
from truestep.impl.optim.step import clipping, native_batches
from truestep.impl.runtime import triton_runtime, uploads

pytest.importorskip("triton")
aten = torch.ops.aten


class Traffic(TorchDispatchMode):
    """Counts what would make the host wait for a GPU, and refuses mixed devices as CUDA does."""

    def __init__(self):
        super().__init__()
        self.waits, self.uploading = 0, False

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
        if function is aten._local_scalar_dense.default and args[0].is_meta:
            self.waits += 1
            return 0
        if function is aten._to_copy.default and kwargs.get("device") not in (None, args[0].device):
            self.waits += not self.uploading
            if args[0].is_meta:
                return torch.ones(args[0].shape, dtype=kwargs.get("dtype", args[0].dtype))
        elif any(x.is_meta for x in tensors):
            takes_numbers = torch.Tag.pointwise in function.tags
            assert all(x.is_meta or (takes_numbers and not x.dim()) for x in tensors), function
        return function(*args, **kwargs)


@pytest.fixture
def traffic(monkeypatch):
    mode, upload = Traffic(), uploads.upload

    def without_waiting(tensor, device):
        mode.uploading = True
        uploaded = upload(tensor, device)
        mode.uploading = False
        return uploaded

    monkeypatch.setattr(uploads, "upload", without_waiting)
    monkeypatch.setattr(triton_runtime, "launch", lambda *_: None)
    monkeypatch.setitem(choice.FUSED_BY_DEVICE, "meta", "fused-triton")
    monkeypatch.setattr(fused, "has_memory", lambda _: True)
    monkeypatch.setattr(fused.Fused, "prepare", lambda _, lists: lists)
    monkeypatch.setattr(clipping, "_has_values", lambda _: True)
    monkeypatch.setattr(native_batches, "fingerprint", lambda _: None)  # C would look for their memory.
    return mode


def waits_in_a_step(traffic, cls, *, scaled=False, **options):
    """With two dtypes, a tensor that is not flat, and one whose gradient goes missing."""
    params = [torch.empty(70, 3, dtype=x, device="meta") for x in (*[torch.bfloat16] * 3, torch.float32)]
    params[1] = params[1][::2]
    for param in params:
        param.grad = torch.empty_like(param)
    optimizer = cls(params, **options)
    if scaled:
        optimizer.grad_scale, optimizer.found_inf = torch.empty(2, device="meta")
    with traffic:
        optimizer.step()
        params[0].grad, traffic.waits = None, 0
        optimizer.step()
    return traffic.waits


STORED = {"state_format": "8bit", "rounding": "kahan"}


@pytest.mark.parametrize("flag", ["fused", "foreach"])
@pytest.mark.parametrize(
    ("cls", "options", "waits"),
    [
        (optim.AdamW, {"rounding": "stochastic"}, 0),
        (optim.Lamb, STORED, 1),
        (optim.Lamb, {**STORED, "capturable": True}, 0),
        (optim.CautiousAdamW, {"max_grad_norm": 1.0, "capturable": True}, 0),
    ],
)
def test_only_the_norm_is_waited_for_and_only_once(traffic, cls, options, waits, flag):
    assert waits_in_a_step(traffic, cls, **options, **{flag: True}) == waits


def test_a_fused_step_does_not_wait_for_its_reductions(traffic):
    assert waits_in_a_step(traffic, optim.StableAdamW, fused=True) == 0


def test_a_fused_step_under_a_grad_scaler_does_not_wait(traffic):
    assert waits_in_a_step(traffic, optim.Lamb, **STORED, scaled=True, fused=True) == 0
