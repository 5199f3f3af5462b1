"""Adafactor and Muon: against their formulas in NumPy, and batched against one at a time."""

import copy

import numpy as np
import pytest
import torch

from truestep.impl import optim
from truestep.impl.optim import batched


def test_adafactor_takes_the_papers_step(param):
    start, grads = (
        np.random.default_rng(0).normal(size=(4, 3)),
        np.random.default_rng(1).normal(size=(3, 4, 3)),
    )
    optimizer = optim.Adafactor([weight := param(torch.tensor(start))], lr=0.6, d=1.01)
    rows, columns = np.zeros(4), np.zeros(3)
    for t, grad in enumerate(grads, 1):
        kept = 1 - t**-0.8
        rows = kept * rows + (1 - kept) * (grad**2).sum(1)
        columns = kept * columns + (1 - kept) * (grad**2).sum(0)
        update = grad / np.sqrt(np.outer(rows, columns) / rows.sum())
        update /= max(1, np.sqrt((update**2).mean()) / 1.01)
        start = start - np.sqrt((start**2).mean()) * min(0.6, t**-0.5) * update
        weight.grad = torch.tensor(grad)
        optimizer.step()
    torch.testing.assert_close(weight, torch.tensor(start))


@pytest.mark.parametrize("shape", [(6, 24), (24, 6)])
@pytest.mark.parametrize("native", [False, True])
def test_muon_maps_the_singular_values_by_its_polynomial(shape, native, param, monkeypatch):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: native)
    weight = param(0.0, torch.randn(shape), size=shape)
    optim.Muon([weight], lr=1, ns_steps=2).step()
    left, values, right = np.linalg.svd(weight.grad.numpy(), full_matrices=False)
    values /= np.linalg.norm(values)
    for _ in range(2):
        values = 3.4445 * values - 4.775 * values**3 + 2.0315 * values**5
    expected = -np.sqrt(max(1, shape[0] / shape[1])) * (left * values) @ right
    assert np.linalg.norm(weight.numpy() - expected) < 8 * torch.finfo(torch.bfloat16).eps * np.linalg.norm(
        expected
    )


@pytest.mark.parametrize("cls", [optim.Adafactor, optim.Muon])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_stack_steps_as_its_members_do_alone(cls, dtype, monkeypatch):
    sizes, update = [], cls._update_stack
    monkeypatch.setattr(
        cls, "_update_stack", lambda self, x, h: (sizes.append(len(x["grad"])), update(self, x, h))
    )
    monkeypatch.setattr(batched, "STACK_CPU", 3 * 12)
    params = [torch.randn(shape, dtype=dtype) for shape in [(4, 3)] * 5 + [(3, 4), (0, 3)]]
    twins = copy.deepcopy(params)
    together, alone = cls(params, lr=0.1, foreach=True), cls(twins, lr=0.1)
    for step in range(3):
        for i, (weight, twin) in enumerate(zip(params, twins, strict=True)):
            weight.grad = twin.grad = None if step == i == 0 else torch.randn_like(weight) * 10.0**-i
        alone.step()
        sizes.clear()
        together.step()
    assert (max(sizes), sum(sizes)) == (3, 6)
    torch.testing.assert_close((params, together.state_dict()["state"]), (twins, alone.state_dict()["state"]))


@pytest.mark.parametrize(("cls", "key"), [(optim.Adafactor, "row_var"), (optim.Muon, "momentum_buffer")])
def test_state_of_the_wrong_shape_is_refused_with_nothing_changed(cls, key, param):
    good, bad = param(size=(2, 3)), param(size=(2, 3))
    optimizer = cls([good, bad], foreach=True)
    optimizer.step()
    before = good.clone()
    optimizer.state[bad][key] = torch.zeros(1, 1)
    with pytest.raises(optim.StepRefused, match=rf"parameter 1 .*{key}.* has shape \(1, 1\)"):
        optimizer.step()
    with pytest.raises(ValueError, match="does not fit parameter 1"):
        cls([good, bad]).load_state_dict(optimizer.state_dict())
    assert torch.equal(good, before)
