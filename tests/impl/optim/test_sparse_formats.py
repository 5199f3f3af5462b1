"""Sparse gradients with a storage format, and with clipping."""

import copy

import pytest
import torch

from truestep.impl import optim

FORMATS = [
    {"rounding": "stochastic"},
    {"rounding": "kahan"},
    {"state_format": "bfloat16"},
    {"state_format": "float32", "rounding": "kahan"},
]


def gradient(like, step):
    """Every third row is left out."""
    grad = torch.randn(like.shape, generator=torch.Generator().manual_seed(step)).to(like.dtype)
    grad[step % 3 :: 3] = 0
    return grad


@pytest.mark.parametrize("options", FORMATS, ids=str)
@pytest.mark.parametrize("cls", [optim.SGD, optim.Adagrad])
@pytest.mark.parametrize(("shape", "sparse_dim"), [((5, 128), 1), ((9, 24), 1), ((70,), 1), ((4, 5, 6), 2)])
def test_the_listed_elements_get_the_bits_of_a_dense_step(cls, options, shape, sparse_dim, monkeypatch):
    dense = gradient(torch.empty(shape, dtype=torch.bfloat16), 9) + 1
    sparse = dense.clone() if len(shape) != 2 else dense.T.contiguous().T
    if cls is optim.SGD:  # It has no state, so only its rounding can be tested.
        options = {"rounding": "stochastic", **options}
    optimizers = [cls([x], lr=0.01, **options) for x in (dense, sparse)]
    monkeypatch.setattr(torch.Tensor, "to_dense", None)
    for step in range(4):
        dense.grad = gradient(dense, step)
        sparse.grad = dense.grad.to_sparse(sparse_dim)
        for optimizer in optimizers:
            optimizer.step()
    found = [(x, optimizer.state[x]) for x, optimizer in zip((dense, sparse), optimizers, strict=True)]
    torch.testing.assert_close(*found, rtol=0, atol=0)


@pytest.mark.parametrize("rounding", ["nearest", "stochastic", "kahan"])
def test_small_steps_of_a_half_precision_embedding_add_up(rounding):
    table = torch.nn.Embedding.from_pretrained(
        torch.full((6, 500), 1.5), freeze=False, sparse=True
    ).bfloat16()
    optimizer = optim.SparseAdam(table.parameters(), lr=1e-3, rounding=rounding, state_format="bfloat16")
    for _ in range(100):
        optimizer.zero_grad()
        table(torch.tensor([4, 1, 4])).sum().backward()
        optimizer.step()
    moved = 1.5 - table.weight.detach().float()
    assert not moved[[0, 2, 3, 5]].any()
    assert moved[[1, 4]].mean() == pytest.approx(0 if rounding == "nearest" else 0.1, rel=0.05)


@pytest.mark.parametrize("options", FORMATS, ids=str)
def test_sparse_adam_resumes_exactly(options):
    def go_on(weight, optimizer, steps):
        for step in steps:
            weight.grad = (gradient(weight, step) * (step != 3)).to_sparse(1)  # One lists nothing.
            optimizer.step()
        return weight

    weight = torch.ones(7, 10, dtype=torch.bfloat16)
    go_on(weight, optimizer := optim.SparseAdam([weight], lr=0.01, **options), range(2))
    fresh = optim.SparseAdam([twin := weight.clone()])
    fresh.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    assert torch.equal(go_on(twin, fresh, range(2, 6)), go_on(weight, optimizer, range(2, 6)))


def test_sparse_adam_refuses_8_bits():
    with pytest.raises(ValueError, match="share their scales"):
        optim.SparseAdam([torch.ones(3)], state_format="8bit")


@pytest.mark.parametrize("options", [{}, {"state_format": "bfloat16"}], ids=str)
@pytest.mark.parametrize("cls", [optim.SGD, optim.Adagrad, optim.SparseAdam])
def test_clipping_adds_up_a_rows_entries_first(cls, options):
    def sparse(values):
        return torch.sparse_coo_tensor([[2, 0, 2]], values, (4, 2), check_invariants=True)

    values = torch.tensor([[1.0, 2.0], [0.0, 12.0], [2.0, 2.0]])
    ours, theirs = torch.ones(4, 2), torch.ones(4, 2)
    ours.grad, theirs.grad = sparse(values), sparse(values / 4)
    given = {"lr": 0.1, **options} | ({} if cls is optim.SGD else {"eps": 1.0})
    (clipping := cls([ours], max_grad_norm=13 / 4, **given)).step()
    cls([theirs], **given).step()
    assert clipping.grad_norm == 13
    torch.testing.assert_close(ours, theirs)
    before, ours.grad = ours.clone(), sparse(values / 0)
    clipping.step()
    assert not clipping.grad_norm.isfinite()
    assert torch.equal(ours, before)
