"""A result that is copied from an earlier one must be the one that torch would work out."""

import pytest
import torch
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode

from truestep.impl import static
from truestep.impl.static.fakes import Fakes
from truestep.impl.static.sizes import Sizes


def layout(x):
    return str((x.shape, x.stride(), x.storage_offset(), x.dtype, x.device, x.is_conj(), x.is_inference()))


def calls_that_differ_in_one_thing(rows):
    """Each would get an earlier one's result if its difference were overlooked."""
    x = torch.empty(rows, 4, 4)
    whole, complex_ = x.long(), x.to(torch.complex64)
    operands = [x, x.mT, x[:, 1:], x[:, :3], whole, complex_, complex_.conj(), x.to("meta")]
    for operand in operands:
        yield from (operand.clone(), operand[:, 1], operand[:, 2], operand.sum(1), operand.sum(1, True))
    yield from (whole + 1, whole + 1.0, whole.bool() + True, whole.bool() + 1, whole / 2)
    yield from (x.new_empty(rows), x.new_empty(rows + 1), x.new_empty(rows, dtype=torch.half), *x.unbind(1))
    torch.set_default_dtype(torch.float64)
    try:
        yield whole / 2
    finally:
        torch.set_default_dtype(torch.float32)
    with torch.inference_mode():
        yield x.clone()
    changed = x.clone()
    yield changed.neg()
    yield changed.unsqueeze_(0).neg()
    yield x.clone().neg()


@pytest.mark.parametrize("free", [False, True])
def test_each_result_has_the_layout_that_torch_gives_it(free):
    sizes = Sizes()
    rows = sizes.free("x", 0) if free else 5
    with sizes.inside_torch():
        with FakeTensorMode(shape_env=sizes):
            expected = list(map(layout, calls_that_differ_in_one_thing(rows)))
        with Fakes(sizes):
            for _ in range(2):
                assert list(map(layout, calls_that_differ_in_one_thing(rows))) == expected


def test_equal_results_are_separate_tensors():
    with Fakes(Sizes()):
        _, first, second = (torch.zeros(4) for _ in range(3))
        torch.gather(first, 0, torch.zeros(4, dtype=torch.long), out=second)
        first.requires_grad_()
        assert (first._version, second._version, second.requires_grad) == (0, 1, False)


def test_a_repeated_layer_is_worked_out_once(monkeypatch):
    worked_out, original = [], Fakes._dispatch_impl
    monkeypatch.setattr(Fakes, "_dispatch_impl", lambda *given: worked_out.append(0) or original(*given))

    def count(layers):
        model = nn.Sequential(*(x for _ in range(layers) for x in (nn.Linear(4, 4), nn.LayerNorm(4))))
        worked_out.clear()
        with static.program_guard(static.Program(), static.Program()):
            pairs = static.append_backward(model(static.data("x", [None, 4])).sum())
        assert len(pairs) == 4 * layers
        return len(worked_out)

    assert 0 < count(3) == count(6)
