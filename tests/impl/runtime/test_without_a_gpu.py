"""The code that only a GPU reaches, on stand-ins for the device, its pinned memory and its driver."""

import contextlib
import shutil
import sysconfig
from types import SimpleNamespace

import pytest
import torch
from torch.overrides import TorchFunctionMode

from truestep.impl import optim
from truestep.impl.errors import KernelUnavailable, StepRefused
from truestep.impl.runtime import triton_runtime, uploads

triton = pytest.importorskip("triton")
CUDA = torch.device("cuda", 0)


class HostAsGpu(TorchFunctionMode):
    """Pins as torch does, which is only on the CPU and never in a capture. Uploads stay on the host."""

    def __init__(self):
        super().__init__()
        self.capturing, self.pinned_bytes = False, []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        if function is torch.Tensor.to and args[1:] == (CUDA,):
            return args[0].clone()
        if function is torch.Tensor.pin_memory:
            result = args[0].clone()
        elif kwargs.pop("pin_memory", False):
            result = function(*args, **kwargs)
            self.pinned_bytes.append(result.nbytes)
        else:
            return function(*args, **kwargs)
        assert result.is_cpu
        assert not self.capturing
        return result

    @contextlib.contextmanager
    def capture(self):
        self.capturing = True
        yield
        self.capturing = False


@pytest.fixture
def gpu(monkeypatch):
    """The Triton back end uploads as it would to a GPU. No kernel runs, and `launches` has the arguments."""
    mode, reserve, upload = HostAsGpu(), uploads.reserve, uploads.upload
    mode.launches = []
    monkeypatch.setattr(uploads, "_LEAST_BYTES", 16)
    monkeypatch.setattr(uploads, "capturing", lambda: mode.capturing)
    monkeypatch.setattr(uploads, "reserve", lambda user, device, size: reserve(user, CUDA, size))
    monkeypatch.setattr(uploads, "upload", lambda tensor, device: upload(tensor, CUDA))
    monkeypatch.setattr(triton_runtime, "launch", lambda *arguments: mode.launches.append(arguments[3:]))
    uploads._graph_memory.cache_clear()
    with mode:
        yield mode
    uploads._graph_memory.cache_clear()


def sgd(*groups):
    for tensor in (x for group in groups for x in group):
        tensor.grad = torch.ones_like(tensor)
    optimizer = optim.SGD([{"params": group} for group in groups], fused=True)
    optimizer._interpret_triton = True
    return optimizer


def capture_step(gpu, optimizer):
    with gpu.capture():
        optimizer._plans, kept = type(optimizer._plans)(), optimizer._plans  # A capture makes new plans.
        optimizer.step()
        optimizer._plans = kept


def test_each_block_belongs_to_its_tensor_whatever_the_default_device(gpu):
    optimizer = sgd([torch.ones(size) for size in (0, 1025, 0, 0, 1, 3072, 0)])
    with torch.device("meta"):
        optimizer.step()
        capture_step(gpu, optimizer)
    assert [owners.tolist() for _, owners in gpu.launches] == [[1, 1, 4, 5, 5, 5]] * 2
    assert gpu.launches[0][0].equal(gpu.launches[1][0])


@pytest.mark.parametrize("stride", [1, 2])
def test_memory_for_graphs_is_set_aside_for_all_groups_of_all_optimizers(gpu, stride):
    optimizers = [sgd(*([torch.ones(8)[::stride]] for _ in range(10))) for _ in range(3)]
    for optimizer in optimizers:
        optimizer.step()
    gpu.launches.clear()
    for optimizer in optimizers * uploads._CAPTURES:
        capture_step(gpu, optimizer)
    assert len(gpu.launches) == (3 if stride == 1 else 30) * uploads._CAPTURES  # Flat groups share a launch.


def test_a_step_outside_the_graph_sets_more_aside_as_the_refusal_says(gpu):
    optimizer = sgd([torch.ones(4)])
    with torch.inference_mode():
        optimizer.step()

    def capture_many():
        for _ in range(1000):
            capture_step(gpu, optimizer)

    with pytest.raises(StepRefused, match="Take a step outside"):
        capture_many()
    gpu.capturing = False
    optimizer.step()
    optimizer.step()
    gpu.launches.clear()
    for _ in range(uploads._CAPTURES):
        capture_step(gpu, optimizer)
    assert len(gpu.launches) == uploads._CAPTURES


def test_pinned_memory_grows_neither_with_sizes_nor_with_optimizers_that_are_gone(gpu):
    for size in (1, 1 << 20, 1, 1, 1):
        optimizer = sgd([torch.ones(size)])
        optimizer.step()
        optimizer._plans.clear()
    assert len(gpu.pinned_bytes) == 1


@pytest.fixture
def launch(monkeypatch, tmp_path):
    """Launches through Triton's own CUDA driver, which has yet to be built."""
    from triton.backends.nvidia import driver
    from triton.runtime import build

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.delenv("CC", raising=False)
    monkeypatch.setattr(torch.cuda, "device", lambda device: contextlib.nullcontext())
    monkeypatch.setattr(driver.CudaDriver, "is_active", staticmethod(lambda: True))
    monkeypatch.setattr(driver, "library_dirs", list)
    for name in ("_active", "_default"):
        monkeypatch.setattr(triton.runtime.driver, name, None)
    if hasattr(build, "_find_compiler"):  # It remembers CC.
        monkeypatch.setattr(build, "_find_compiler", build._find_compiler.__wrapped__)
    source = f"def {triton_runtime.KERNEL}(table):\n    pass\n"
    return lambda: triton_runtime.launch(source, CUDA, 1, torch.zeros(1))


def test_a_compiler_of_several_words_makes_kernels_unavailable(launch, monkeypatch):
    monkeypatch.setenv("CC", "gcc -O1")
    with pytest.raises(KernelUnavailable, match="CC='gcc -O1' as the name of one program"):
        launch()


def test_missing_python_headers_make_kernels_unavailable(launch, monkeypatch, tmp_path):
    monkeypatch.setattr(sysconfig, "get_paths", lambda *_, **__: {"include": str(tmp_path)})
    with pytest.raises(KernelUnavailable, match=r"Python\.h is not in .* python3-dev"):
        launch()


def test_a_missing_compiler_makes_kernels_unavailable(launch, monkeypatch):
    monkeypatch.setattr(shutil, "which", lambda name: None)
    with pytest.raises(KernelUnavailable, match="Failed to find C compiler"):
        launch()


def test_rocm_makes_kernels_unavailable(launch, monkeypatch):
    monkeypatch.setattr(torch.version, "hip", "7.0")
    with pytest.raises(KernelUnavailable, match="built for ROCm"):
        launch()


@pytest.fixture
def driver(launch, monkeypatch):
    """Stands for an H100 that runs nothing. Triton's own JIT binds the arguments and compiles."""
    launched = []
    stand_in = SimpleNamespace(
        launched=launched,
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: triton.backends.compiler.GPUTarget("cuda", 90, 32),
        launcher_cls=lambda source, metadata: lambda *arguments: launched.append((metadata, arguments[:3])),
        utils=SimpleNamespace(
            load_binary=lambda *_: (None, 1, 0, 0, 1024),  # With no module, Triton has none to unload.
            get_device_properties=lambda device: {"max_shared_mem": 227 * 1024},
        ),
    )
    monkeypatch.setattr(triton.runtime.driver, "_active", stand_in)
    monkeypatch.setattr(triton_runtime, "load", triton_runtime.load.__wrapped__)
    return stand_in


def test_tritons_jit_takes_the_options(driver, launch):
    launch()
    ((metadata, grid),) = driver.launched
    assert (grid, metadata.enable_fp_fusion, metadata.enable_reflect_ftz) == ((1, 1, 1), False, False)


def test_a_launcher_that_cannot_be_built_makes_kernels_unavailable(driver, launch, monkeypatch):
    """The driver may come from the cache, so that the compiler first fails here."""
    monkeypatch.setenv("CC", shutil.which("false"))
    driver.launcher_cls = lambda *_: triton.runtime.build.compile_module_from_src("", "launcher")
    with pytest.raises(KernelUnavailable, match="non-zero exit status"):
        launch()


def test_a_kernel_that_does_not_compile_is_not_called_unavailable(driver):
    source = f"def {triton_runtime.KERNEL}(table):\n    table.no_such_method()\n"
    with pytest.raises(triton.CompilationError):
        triton_runtime.launch(source, CUDA, 1, torch.zeros(1))
