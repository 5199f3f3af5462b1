"""Without an oracle, every sampled element of a back end must be within its bound of the reference's."""

import dataclasses
import functools

import pytest
import torch

from truestep.bench.optim import targets
from truestep.bench.optim.agreement import STEPS, Agreement
from truestep.bench.optim.comparison import comparison
from truestep.bench.optim.workload import SharedTensors, Workload
from truestep.verify.core.errors import CannotRun, Violation


class Signs(torch.optim.Optimizer):
    """Sign descent with an L2 penalty, so that a rounding turns the step round where the two terms cancel."""

    def __init__(self, params, wide=False, wrong=None):
        super().__init__(params, {})
        self.wide, self.wrong = wide, wrong

    @torch.no_grad()
    def step(self):
        for i, p in enumerate(self.param_groups[0]["params"]):
            x, grad = (p.double(), p.grad.double()) if self.wide else (p, p.grad)
            direction = (grad + 0.7 * x).sign()
            if self.wrong is not None and i == 7:
                direction[-1] *= self.wrong
            p.copy_(x - 0.004 * direction)


def shared(dtype, shapes=((64,),) * 40, seed=0):
    return SharedTensors(Workload("test", shapes, dtype, 1), "cpu", seed)


def check(tensors, build):
    return Agreement(tensors, Signs, "the loop").check(build, count_calls=False)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
@pytest.mark.parametrize("wrong", [0, -1, torch.nan], ids=["skipped", "reversed", "nan"])
def test_one_wrong_element_in_thousands_is_caught(dtype, wrong):
    with pytest.raises(Violation, match=r"tensor 7, element 63 is .*, where the loop has"):
        check(shared(dtype), functools.partial(Signs, wrong=wrong))


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_a_correct_back_end_passes_although_rounding_turns_some_of_its_signs(dtype):
    tensors, wide, ends = shared(dtype, [(64,)] * 600), functools.partial(Signs, wide=True), []
    for build in (Signs, wide):
        tensors.randomise()
        optimizer = build(tensors.params)
        for _ in range(STEPS):
            optimizer.step()
        ends.append(tensors.sampler.sample(tensors.params))
    assert abs(ends[0] - ends[1]).max() > 0.003, "no sign was turned, so this input shows nothing"
    check(tensors, wide)


def test_a_reference_that_only_the_nudge_breaks_still_judges():
    class Divides(torch.optim.SGD):
        def step(self):
            for p in self.param_groups[0]["params"]:
                p.data -= self.defaults["lr"] * (p.grad / p.grad.abs())

    # A gradient's square must underflow, and none may be zero. The draws differ between releases of torch.
    drawn = (shared("float16", seed=seed) for seed in range(20))
    tensors = next(x for x in drawn if 0 < torch.cat(x.grads).abs().min() < 2**-12)
    check = functools.partial(Agreement(tensors, Divides, "the loop").check, count_calls=False)
    check(Divides)
    with pytest.raises(Violation, match="where the loop has"):
        check(functools.partial(Divides, lr=0.01))


def test_a_reference_that_is_not_finite_is_a_fault_of_its_own_library_alone():
    (target,) = targets.load(["truestep.impl.optim:Adam"], {"foreach": False})  # torch's eps is 0 in float16.
    expected = {"truestep": CannotRun, "torch": Violation}
    contenders = comparison(target, shared("float16", [(16, 24)] * 2)).contenders
    assert {x.labels["library"] for x in contenders} == expected.keys()
    for contender in contenders:
        with pytest.raises(expected[contender.labels["library"]], match="torch loop are not finite"):
            contender.check()


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        *((name, "bfloat16") for name in ("Adam", "Adafactor", "Muon")),
        ("Rprop", "float16"),  # torch's products of two small gradients underflow, and truestep's do not.
        *(
            pytest.param(x, "bfloat16", marks=pytest.mark.deep)
            for x in ("Adagrad", "Adamax", "Lion", "NAdam", "RMSprop")
        ),
    ],
)
def test_correct_back_ends_of_two_libraries_agree_in_half_precision(name, dtype):
    (target,) = targets.load(
        [f"truestep.impl.optim:{name}"], {} if name == "Rprop" else {"weight_decay": 0.3}
    )
    tensors = shared(dtype, [(16, 24)] * 12, seed=1)
    contenders = comparison(dataclasses.replace(target, entry=None), tensors).contenders
    assert len(contenders) > 2
    for contender in contenders:
        contender.check()
