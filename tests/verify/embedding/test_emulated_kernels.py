"""An embedding's Triton kernel is judged by its launch, whatever becomes of the error."""

import contextlib

import pytest
import torch

from truestep.impl.embedding import TableBatchedEmbedding
from truestep.impl.runtime import triton_runtime
from truestep.verify import ptx
from truestep.verify.core.evidence import Evidence
from truestep.verify.embedding import strategies
from truestep.verify.embedding.check import check_case

pytest.importorskip("triton")

CLEARS = """
import triton.language as tl

def truestep_step(scratch):
    tl.store(scratch + tl.arange(0, 128), 0.0)
"""


def falling_back(elements):
    def launch(module, arguments):
        with contextlib.suppress(AssertionError):
            triton_runtime.load(CLEARS, False)[(1,)](torch.empty(elements))

    def build(tables, **options):
        module = TableBatchedEmbedding(tables, **options, fused=False)
        module.register_forward_pre_hook(launch)
        return module

    return build


@pytest.mark.parametrize("name", ["oracle", "bad-input"])
def test_an_overrun_counts_even_if_its_error_is_caught(name):
    case = strategies.simplest("sgd", 0)
    with ptx.for_subjects_on("cpu"):
        check_case(name, falling_back(128), "cpu", case, Evidence())
        with pytest.raises(ptx.KernelFault, match="outside a tensor"):
            check_case(name, falling_back(127), "cpu", case, Evidence())
