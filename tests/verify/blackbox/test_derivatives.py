"""Derivatives of a step that rounds float64 to float32, whose usual finite differences are mostly noise."""

import pytest

from truestep.impl import optim

SUBJECT = """
from truestep.verify.blackbox.catalogue.bases import SGD

class Mine(SGD):
    def first_buffer(self, grad, group):
        return grad.float().to(grad.dtype){detached}
"""


def findings(subject):
    return [(x.kind, "to a few digits" in x.summary) for x in subject.findings if x.property == "derivatives"]


@pytest.mark.parametrize(("detached", "found"), [("", ("trait", True)), (".detach()", ("fault", False))])
def test_only_a_wrong_derivative_is_a_fault(detached, found, examine, write):
    target = f"{write(SUBJECT.format(detached=detached))}:Mine"
    fixed = {"momentum": 0.9, "dampening": 0.0, "weight_decay": 0.0, "nesterov": False, "maximize": False}
    assert findings(examine(target, "derivatives", fixed=fixed)) == [found]


@pytest.mark.deep
@pytest.mark.parametrize("cls", [optim.Lamb, optim.AdamW, optim.Adamax, optim.RMSprop, optim.CautiousAdamW])
def test_float32_state_is_no_fault(cls, examine):
    subject = examine(cls, "derivatives", fixed={"state_format": "float32"})
    assert findings(subject) == [("trait", True)]
