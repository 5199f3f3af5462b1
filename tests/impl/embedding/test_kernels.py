import contextlib
import ctypes
import functools
import mmap
import platform

import pytest
import torch

from truestep.bench.measure import footprint
from truestep.impl.embedding import TableBatchedEmbedding, fused_triton
from truestep.verify.core.evidence import Evidence
from truestep.verify.embedding import built_in, options, properties, strategies
from truestep.verify.ptx import KernelFault

X86 = platform.machine() == "x86_64"
CPUS = ["cc", *(["cc -mno-avx512f", "cc -mno-avx"] if X86 else [])]


def fenced(tensor):
    """A copy that ends where memory does, so that going past it crashes."""
    size = -(-tensor.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = mmap.mmap(-1, size + mmap.PAGESIZE)
    end = ctypes.addressof(ctypes.c_char.from_buffer(memory)) + size
    assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(end), mmap.PAGESIZE, 0) == 0
    copy = torch.frombuffer(memory, dtype=tensor.dtype, count=tensor.numel(), offset=size - tensor.nbytes)
    return copy.view(tensor.shape).copy_(tensor)


@pytest.mark.parametrize(
    ("compiler", "optimizer", "dtype"),
    [
        pytest.param(compiler, *kind, marks=pytest.mark.deep if (i + j) % 2 else [])
        for i, compiler in enumerate(CPUS)
        for j, kind in enumerate([("adagrad", "float16"), ("rowwise_adagrad", "bfloat16")])
    ],
)
def test_each_vector_width_is_right_and_stays_inside_the_tables(compiler, optimizer, dtype, monkeypatch):
    def build(*arguments, **given):
        module = TableBatchedEmbedding(*arguments, **given)
        for tensor in module.weights + module.state:
            tensor.data = fenced(tensor)
        return module

    monkeypatch.setenv("CC", compiler)
    case = strategies.simplest(optimizer)
    for name in ("duplicates", "weighted", "max_norm", "max_gradient", "stochastic", dtype):
        case = options.OPTIONS[name].add(case)
    case = options.configured(case, tables=((9, 3), (5, 147)))
    properties.matches_oracle(build, "cpu", case, evidence := Evidence())
    assert (evidence.moved, evidence.unjudged) == (1, 0)


@pytest.mark.parametrize("dim", [3, 16, 37])
@pytest.mark.parametrize(("options", "limit"), [({}, 9), ({"max_gradient": 2}, 2)])
def test_each_per_sample_weight_gets_its_own_rows_gradient_in_a_bag_of_any_size(dim, options, limit):
    """The kernel takes several rows together, and then the rest. Small whole numbers keep it exact."""
    module, sizes = TableBatchedEmbedding([(50, dim)], "sgd", **options), torch.arange(11)
    (table,) = module.weights
    table.data = fenced(rows := torch.randint(-5, 6, table.shape).float())
    indices, grad = torch.arange(55) % 50, torch.randint(-5, 6, (11, dim)).float()
    weights = torch.ones(55, requires_grad=True)
    module(indices, torch.cat([sizes[:1], sizes.cumsum(0)]), weights).backward(grad)
    expected = (rows[indices] * grad.clamp(-limit, limit).repeat_interleave(sizes, 0)).sum(1)
    assert torch.equal(weights.grad, expected)


def test_the_code_for_a_large_tables_dimension_is_right():
    case = options.configured(strategies.crowded("rowwise_adagrad", 0), tables=((30000, 36), (50, 64)))
    properties.matches_oracle(TableBatchedEmbedding, "cpu", case, evidence := Evidence())
    assert (evidence.moved, evidence.unjudged) == (1, 0)


@pytest.mark.parametrize("fused", [True, False])
def test_extra_memory_does_not_grow_with_the_table(fused):
    def peak(rows):
        module = TableBatchedEmbedding([(rows, 7)], "adagrad", fused=fused)
        inputs = torch.arange(64), torch.arange(0, 65, 4)
        return footprint.measure(lambda: module(*inputs).sum().backward(), "cpu").peak_extra_bytes

    assert 0 < peak(64) == peak(100_000)


@pytest.mark.parametrize("barrier", ["tl.debug_barrier()", ""])
def test_without_its_barrier_a_frequent_rows_state_races(barrier, monkeypatch):
    """A row with many occurrences has a program of its own, each of whose warps loads the state."""
    pytest.importorskip("triton")
    source = fused_triton._backward_source
    monkeypatch.setattr(
        fused_triton,
        "_backward_source",
        lambda *a, **k: source(*a, **k).replace("tl.debug_barrier()", barrier),
    )
    build, evidence = functools.partial(built_in.build, built_in.EMULATED), Evidence()
    with (
        contextlib.nullcontext()
        if barrier
        else pytest.raises(KernelFault, match=r"race between warps .*state")
    ):
        properties.matches_oracle(build, "cpu", strategies.one_frequent_row("rowwise_adagrad", 0), evidence)
    assert bool(evidence.moved) == bool(barrier)
