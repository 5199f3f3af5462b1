"""What trainers do with a GPU around a step. On the CPU the same code runs, with no graph and one stream."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import filelock
import torch
from torch import Tensor
from torch.optim import Optimizer

from truestep.impl.errors import StepRefused
from truestep.impl.runtime import kernel_cache
from truestep.verify.core.errors import CannotRun, Violation, blaming
from truestep.verify.core.evidence import Evidence
from truestep.verify.embedding import built_in
from truestep.verify.optim import strategies
from truestep.verify.optim.step_recorder import StepRecorder
from truestep.verify.optim.subject import Subject

WARM_UP = 2
_SIZES = (5, 1024, 3000)
_BUSY_CYCLES = 10**9
"""About half a second, in which the host gets several steps ahead of the GPU."""


def taking_turns(test: Callable[[Any, int, Evidence], None]) -> Callable[[Any, int, Evidence], None]:
    """For one that needs gigabytes on the device. The check of a large tensor holds the same lock."""

    @functools.wraps(test)
    def alone(subject: Any, seed: int, evidence: Evidence) -> None:
        with filelock.FileLock(kernel_cache.directory() / "large.lock"):
            test(subject, seed, evidence)
            torch.cuda.empty_cache()

    return alone


def float_rate_in_a_graph(subject: Subject, seed: int, evidence: Evidence) -> None:
    """With `fused=True` and nothing else, a capture is refused cleanly or else replays rightly."""
    scenario = replace(strategies.replayed(subject.entry), tensor_lr=False, lr_factor=1.0, seed=seed)
    recorder, take = StepRecorder(subject, scenario), None

    def replay(graph: Callable[[], object]) -> None:
        graph()
        torch.autograd.graph.increment_version(recorder.params)

    for step in range(scenario.steps):
        recorder.set_up(step)
        if step == WARM_UP:
            with blaming("capturing a step"), contextlib.suppress(StepRefused):
                take = functools.partial(replay, captured(recorder.optimizer, subject.device))
        _judge(recorder, take, evidence)


def default_device(subject: Subject, seed: int, evidence: Evidence) -> None:
    """`torch.set_default_device` changes no step. The meta device stands in for a GPU."""
    recorder = StepRecorder(subject, replace(strategies.awkward_tensors(subject.entry, "float32"), seed=seed))

    def take() -> None:
        with torch.device("meta" if subject.device == "cpu" else subject.device):
            recorder.optimizer.step()

    for step in range(recorder.scenario.steps):
        recorder.set_up(step)
        _judge(recorder, take, evidence)


def side_stream(subject: Subject, seed: int, evidence: Evidence) -> None:
    """Steps that are queued on a busy stream, each with another rate, equal steps that are waited for."""
    library, ends = torch.get_device_module(subject.device), []
    start, *grads = _values(8, seed, subject.device)
    for queued in (False, True):
        params = _with_grads(start)
        with blaming("step()"):
            optimizer = subject.build(params, subject.entry.variants[0])
            if (group := optimizer.param_groups[0]).get("max_grad_norm"):
                group["capturable"] = True  # Otherwise a step waits for the norm.
            for _ in range(WARM_UP):
                optimizer.step()
            library.synchronize(subject.device)
            with _on_a_busy_stream(subject.device) if queued else contextlib.nullcontext():
                for grad in grads:
                    torch._foreach_copy_([x.grad for x in params], grad)
                    optimizer.param_groups[0]["lr"] *= 0.7
                    optimizer.step()
                    if not queued:
                        library.synchronize(subject.device)
                ends.append([x.clone() for x in params])
            library.synchronize(subject.device)
    require_equal(*ends, start, "queued on another stream", evidence)


def grad_scaler(subject: Subject, seed: int, evidence: Evidence) -> None:
    """The kernel unscales by a power of two exactly, and skips a step whose gradient has overflowed."""
    start, *grads = _values(6, seed, subject.device)
    plain, scaled = _with_grads(start), _with_grads(start)
    scaler = torch.amp.GradScaler(torch.device(subject.device).type, init_scale=8.0)
    with blaming("step()"):
        optimizers = [subject.build(x, subject.entry.timed_with) for x in (plain, scaled)]
        for number, grad in enumerate(grads):
            torch._foreach_copy_([x.grad for x in plain], grad)
            torch._foreach_copy_([x.grad for x in scaled], scaler.scale(grad))
            if number == 2:
                scaled[-1].grad[-1] = torch.inf
            else:
                optimizers[0].step()
            scaler.step(optimizers[1])
            scaler.update()
    require_equal(plain, scaled, start, "under a GradScaler", evidence)


@taking_turns
def many_groups_in_a_graph(subject: Subject, seed: int, evidence: Evidence) -> None:
    """Twenty groups of equal rows replay as one such row steps."""
    rows = 1 if subject.device == "cpu" else 25_000
    (_, _, start), (_, _, grad) = _values(2, seed, subject.device)
    start, grad = start.bfloat16(), grad.bfloat16()
    require_room(subject.device, 45 * rows * start.nbytes)
    small, large = start.clone(), [start.repeat(rows, 1) for _ in range(20)]
    for param in (small, *large):
        param.grad = grad.expand_as(param).clone()
    with blaming("capturing a step"):
        reference = subject.build([small], {"lr": 0.1})
        optimizer = subject.build([{"params": [x]} for x in large], {"lr": 0.1})
        optimizer.step()
        replay = captured(optimizer, subject.device)
        for _ in range(2):
            replay()
        for _ in range(3):
            reference.step()
    require_equal([small] * len(large), large, [start], "replayed from a graph", evidence)


@taking_turns
def far_rows(subject: tuple[str, str], seed: int, evidence: Evidence) -> None:
    """Rows past a table's first 2**31 elements are pooled and stepped as those of a small table."""
    (optimizer, device), dim, count = subject, 64, 8
    rows = 1000 if device == "cpu" else 2**31 // dim + count
    require_room(device, 2 * 4 * rows * dim)
    generator = torch.Generator().manual_seed(seed)
    start, grad = torch.randn(2, count, dim, generator=generator).to(device)
    # One row occurs often enough to get a program of its own.
    indices = torch.tensor([*range(count), *[count - 1] * 40], device=device)
    offsets = torch.arange(0, len(indices) + 1, len(indices) // count, device=device)
    ends = []
    for size in (count, rows):
        with blaming("forward and backward"):
            module = built_in.build(built_in.paths(device)[-1], [(size, dim)], optimizer, 0.5, device=device)
            with torch.no_grad():
                module.weights[0][-count:] = start
            (output := module(indices + (size - count), offsets)).backward(grad)
        ends.append([*(x[-count:].clone() for x in (*module.weights, *module.state)), output.detach()])
    require_equal(*ends, [start], "at the end of a large table", evidence)


OF_EVERY_OPTIMIZER = {
    ("a float rate in a CUDA graph", "a float rate, no graph"): float_rate_in_a_graph,
    ("on a busy stream, with no wait", "a changing rate, one stream"): side_stream,
    ("with CUDA as the default device", "with meta as the default device"): default_device,
}
"""By what each shows on a GPU, and on the CPU."""
OF_SGD = {
    ("20 groups of 75M in a CUDA graph", "20 small groups, no graph"): many_groups_in_a_graph,
    ("under a GradScaler on the GPU", "under a GradScaler on the CPU"): grad_scaler,
}
"""Its scalars are the same bits on the host and on the device, so these can compare exactly."""


def captured(optimizer: Optimizer, device: str) -> Callable[[], object]:
    if device == "cpu":
        return optimizer.step
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.device(device), torch.cuda.graph(graph, stream=torch.cuda.Stream(device)):
        optimizer.step()
    return graph.replay


@contextlib.contextmanager
def _on_a_busy_stream(device: str) -> Iterator[None]:
    """Anything in the block that makes the host wait for the GPU raises."""
    if device == "cpu":
        yield
        return
    with torch.cuda.device(device), torch.cuda.stream(torch.cuda.Stream(device)):
        torch.cuda._sleep(_BUSY_CYCLES)
        torch.cuda.set_sync_debug_mode("error")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode("default")


def require_room(device: str, size: int) -> None:
    if device != "cpu" and torch.cuda.mem_get_info(device)[0] < size:
        raise CannotRun(f"it needs {size / 2**30:.0f} GiB of free memory on {device}")


def _values(count: int, seed: int, device: str) -> list[list[Tensor]]:
    generator = torch.Generator().manual_seed(seed)
    return [[torch.randn(size, generator=generator).to(device) for size in _SIZES] for _ in range(count)]


def _with_grads(values: Sequence[Tensor]) -> list[Tensor]:
    params = [x.clone() for x in values]
    for param in params:
        param.grad = torch.ones_like(param)
    return params


def _judge(recorder: StepRecorder, take: Callable[[], object] | None, evidence: Evidence) -> None:
    changes = recorder.step(take)
    for change in changes:
        evidence.judge(change.after, change.expected(recorder.subject), change.locate, "the oracle")
    evidence.moved |= any(change.moved for change in changes)


def require_equal(
    expected: Sequence[Tensor],
    actual: Sequence[Tensor],
    start: Sequence[Tensor],
    when: str,
    evidence: Evidence,
) -> None:
    for index, (right, seen) in enumerate(zip(expected, actual, strict=True)):
        if wrong := int(((right != seen) & ~(right.isnan() & seen.isnan())).count_nonzero()):
            raise Violation(f"{when}, {wrong:,} of the {seen.numel():,} elements of tensor {index} differ")
        evidence.judged += seen.numel()
    evidence.moved += not expected[0].equal(start[0])
