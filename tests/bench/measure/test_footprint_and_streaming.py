import pytest
import torch

from truestep.bench.measure import footprint, state, streaming
from truestep.verify.core.devices import using_threads


def test_the_footprint_is_the_peak_and_not_the_sum():
    def step():
        for _ in range(3):
            torch._foreach_add([torch.empty(1000)], 1.0)

    uncounted, found = footprint.measure(step, "cpu", count_calls=False), footprint.measure(step, "cpu")
    assert 8000 <= found.peak_extra_bytes == uncounted.peak_extra_bytes < 8100
    assert (uncounted.foreach_calls, found.foreach_calls) == (None, 3)


@pytest.mark.parametrize("threads", [1, 2])
def test_a_bare_pass_changes_no_value(threads):
    grads, *written = [[torch.randn(size) for size in (3, 17, 200_001)] for _ in range(3)]
    before = [tensor.clone() for column in (grads, *written) for tensor in column]
    with using_threads(threads):
        for bare_pass in streaming.StreamingLimit(grads, written).passes.values():
            bare_pass()
    assert all(map(torch.equal, before, (tensor for column in (grads, *written) for tensor in column)))


def test_a_bare_pass_reaches_every_byte(monkeypatch):
    monkeypatch.setattr(streaming, "_SOURCE", streaming._SOURCE.replace("= job->zero", "= 255"))
    grads = [torch.randint(1, 255, (size,), dtype=torch.uint8) for size in (3, 130, 600_001)]
    written = [[torch.zeros_like(grad) for grad in grads] for _ in range(2)]
    streaming.StreamingLimit(grads, written).passes["bare pass in C, prefetch 0"]()
    assert all(all(map(torch.equal, grads, column)) for column in written)


def test_bare_passes_reach_every_byte_of_tensors_of_other_widths(monkeypatch):
    monkeypatch.setattr(streaming, "_SOURCE", streaming._SOURCE.replace("= job->zero", "= 255"))
    monkeypatch.setattr(streaming, "_PREFETCH", [0])
    sizes = (130, 70_001)
    grads = [torch.full((size,), -1, dtype=torch.int32) for size in sizes]
    codes = [torch.zeros(size, dtype=torch.uint8) for size in sizes]
    scales = [torch.zeros(0, dtype=torch.uint8), torch.zeros(2188, dtype=torch.uint8)]
    limit = streaming.StreamingLimit(grads, [codes, scales], read_first=[[grads, codes]])
    limit.passes["bare pass in C, prefetch 0"]()
    assert all((x == 255).all() for x in (*codes, *scales))
    assert all((x == -1).all() for x in grads)
    assert limit.bytes_moved == (4 + 2 + 4 + 1) * sum(sizes) + 2 * 2188


class _Packed(torch.Tensor):
    """Looks like float32, and holds a byte for each element and one scale."""

    def __new__(cls, size):
        self = torch.Tensor._make_wrapper_subclass(cls, (size,))
        self.codes, self.scale = torch.zeros(size, dtype=torch.uint8), torch.zeros(1)
        return self

    def __tensor_flatten__(self):
        return ["codes", "scale"], None

    @classmethod
    def __torch_dispatch__(cls, *_):
        raise NotImplementedError


def test_state_is_counted_by_the_memory_that_it_holds():
    first, second = params = [torch.zeros(100), torch.zeros(100)]
    optimizer, table = torch.optim.SGD(params), torch.zeros(24)
    optimizer.state[first] = {"packed": _Packed(100), "table": table, "itself": first.detach()}
    optimizer.state[second] = {"listed": [torch.zeros(100, dtype=torch.bfloat16)], "table": table[:5]}
    assert state.bytes_per_parameter(optimizer) == (104 + 96 + 200) / 200
