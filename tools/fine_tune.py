"""Fine-tunes distilgpt2 on the CPU, and compares held-out loss and memory with torch's AdamW.

    python tools/fine_tune.py [--steps 80] [--lr 2e-5] [--widen] [--run NAME ...]

It needs transformers, which downloads the model. The text is Python's own pydoc topics, so it varies a little
with the version of Python. Every run sees the same batches without dropout, and has a process of its own.
"""

import argparse
import contextlib
import multiprocessing
import resource
import sys
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from pydoc_data.topics import topics
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoModelForCausalLM, AutoTokenizer

from truestep.impl import optim

MODEL = "distilbert/distilgpt2"
TOKENS, HELD_OUT_BATCHES, MAX_GRAD_NORM = 128, 24, 1.0
MIB = 1 << 20


class Run(NamedTuple):
    dtype: torch.dtype
    formats: Mapping[str, Any] | None = None
    """None stands for torch's AdamW."""


RUNS = {
    "torch-float32": Run(torch.float32),
    "torch-bfloat16": Run(torch.bfloat16),
    "8bit-stochastic": Run(torch.bfloat16, {"state_format": "8bit", "rounding": "stochastic"}),
    "8bit-kahan": Run(torch.bfloat16, {"state_format": "8bit", "rounding": "kahan"}),
}


class WidenedProducts(TorchDispatchMode):
    """Multiplies bfloat16 matrices in float32 and rounds once, as a CPU with bfloat16 instructions does.

    It widens a slice at a time and keeps none, so weights and saved activations take no more memory.
    """

    _SLICE = 1024

    def __torch_dispatch__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        aten = torch.ops.aten
        if func in (aten.mm.default, aten.addmm.default) and args[0].dtype == torch.bfloat16 and not kwargs:
            return self._product(*args[-2:], *args[:-2])
        if func is aten.bmm.default and args[0].dtype == torch.bfloat16:
            return torch.bmm(args[0].float(), args[1].float()).bfloat16()
        return func(*args, **(kwargs or {}))

    def _product(self, a: Tensor, b: Tensor, bias: Tensor | None = None) -> Tensor:
        result = a.new_empty(len(a), b.shape[1])
        for rows in self._slices(len(a)):
            for columns in self._slices(b.shape[1]):
                total = torch.zeros(result[rows, columns].shape)
                if bias is not None:
                    total += bias.expand_as(result)[rows, columns]
                for inner in self._slices(len(b)):
                    total.addmm_(a[rows, inner].float(), b[inner, columns].float())
                result[rows, columns] = total
        return result

    def _slices(self, size: int) -> list[slice]:
        return [slice(start, start + self._SLICE) for start in range(0, size, self._SLICE)]


def batches() -> tuple[Tensor, Tensor]:
    """Those for training and those held out. Topics repeat each other, so each paragraph is taken once."""
    paragraphs = dict.fromkeys(x for name in sorted(topics) for x in topics[name].split("\n\n"))
    text = "\n".join(" ".join(x.split()) for x in paragraphs)
    tokens = torch.tensor(AutoTokenizer.from_pretrained(MODEL)(text, verbose=False).input_ids)
    rows = tokens[: len(tokens) // TOKENS * TOKENS].view(-1, 1, TOKENS)
    rows = rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))]
    return rows[HELD_OUT_BATCHES:], rows[:HELD_OUT_BATCHES]


def peak_bytes() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


@torch.no_grad()
def held_out_loss(model: Any) -> float:
    """In float32 for every run, so that only the weights differ."""
    model.float()
    return float(torch.stack([model(x, labels=x, use_cache=False).loss for x in batches()[1]]).mean())


def fine_tune(name: str, steps: int, lr: float, widen: bool) -> str:
    """Gives the run's row of the table."""
    run, (training, _) = RUNS[name], batches()
    before = peak_bytes()
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=run.dtype, attn_implementation="eager").eval()
    params = list(model.parameters())
    if run.formats is None:
        optimizer = torch.optim.AdamW(params, lr, fused=True)
    else:
        optimizer = optim.AdamW(params, lr, fused=True, max_grad_norm=MAX_GRAD_NORM, **run.formats)
    products: Callable[[], Any] = contextlib.nullcontext
    if widen and run.dtype == torch.bfloat16:
        products = WidenedProducts
    for step in range(steps):
        batch = training[step % len(training)]
        with products():
            model(batch, labels=batch, use_cache=False).loss.backward()
        if run.formats is None:
            torch.nn.utils.clip_grad_norm_(params, MAX_GRAD_NORM)
        optimizer.step()
        optimizer.zero_grad()
    peak = peak_bytes()
    state = sum(x.nbytes for entries in optimizer.state.values() for x in entries.values())
    each = state / sum(x.numel() for x in params)
    sizes = " | ".join(f"{x / MIB:,.0f}" for x in (state, peak, peak - before))
    return f"| {name} | {held_out_loss(model):.4f} | {each:.2f} | {sizes} |"


def untrained() -> str:
    return f"| before training | {held_out_loss(AutoModelForCausalLM.from_pretrained(MODEL).eval()):.4f} |"


def in_new_process(function: Callable[..., str], *args: Any) -> str:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *args).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--steps", type=int, default=80)
    parser.add_argument("--lr", type=float, default=2e-5)
    parser.add_argument("--widen", action="store_true", help="for a CPU without bfloat16 instructions")
    parser.add_argument("--run", nargs="+", choices=RUNS, default=list(RUNS))
    args = parser.parse_args()
    print(
        "| Run | Held-out loss | State, bytes a parameter | State, MiB | Peak RSS, MiB | Above start, MiB |"
    )
    print("|---|---|---|---|---|---|")
    print(in_new_process(untrained), flush=True)
    for name in args.run:
        print(in_new_process(fine_tune, name, args.steps, args.lr, args.widen), flush=True)


if __name__ == "__main__":
    main()
