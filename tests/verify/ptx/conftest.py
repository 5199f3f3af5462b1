import pytest

from truestep.verify import ptx
from truestep.verify.ptx import tensors
from truestep.verify.ptx.machine import Kernel

_MODULE = """
.extern .shared .align 16 .b8 smem[];
.visible .entry test({parameters})
{{
.reg .pred %p<8>; .reg .b32 %r<16>; .reg .b64 %rd<16>; .reg .b64 %at<8>;
{loads}
mov.u32 %r0, %tid.x; mov.u32 %r1, %ctaid.x;
{body}
ret;
}}
.file 1 "kernel.py"
"""


@pytest.fixture
def run():
    """Runs lines of PTX, each as its own line of kernel.py. `%at0` and so on hold the tensors' addresses."""

    def launch(lines, *given, warps=1, blocks=1, shared=0):
        count = range(len(given))
        text = _MODULE.format(
            parameters=", ".join(f".param .u64 given{i}" for i in count),
            loads=" ".join(f"ld.param.b64 %at{i}, [given{i}];" for i in count),
            body="\n".join(f".loc 1 {i} 0\n{line}" for i, line in enumerate(lines, 1)),
        )
        extents = dict(enumerate(map(tensors.extent, given)))
        kernel = Kernel(text, "xyzw", count, warps, shared)
        kernel.launch((blocks, 1, 1), [start for start, _ in extents.values()], extents)

    return launch


@pytest.fixture
def emulated():
    """Launches a Triton kernel."""

    def launch(kernel, blocks, *arguments, **options):
        with ptx.emulating():
            kernel[blocks if isinstance(blocks, tuple) else (blocks,)](*arguments, **options)

    return launch
