import pytest
import torch

from truestep.bench.measure import footprint, streaming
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
