"""How far two runs may differ when there is no oracle to bound their rounding.

A result may be off by the sum of three terms:

- the rounding of its own storage, twice in every step;
- a share of the update, for the rounding of everything that the update is made from;
- a multiple of how far it moves when the inputs move by one rounding, which is what sign functions,
  decompositions and cancellation make of the first two.
"""

import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from truestep.verify.blackbox.execution import Tensors

FLOAT32 = torch.finfo(torch.float32).eps
"""The finest rounding that is asked for: many optimizers keep float32 scalars in a float64 run."""

OPERATIONS = 64
"""The roundings that an update may add up to."""

MOST_SHARE = 0.25
"""No rounding explains more of an update than this. It is the limit in half precision."""

_ORDERED = re.compile(
    r"linalg_(qr|eig|svd|chol)|tri[ul]|fft|cum|conv|pool|roll|slice|split|topk|sort|diff|pad"
)

NOISE_RUNS = 3
NOISE_FACTOR = 8


def share_of_update(eps: float, options: Mapping[str, Any]) -> float:
    """`1 - beta` magnifies the rounding of beta, and so does a bias correction."""
    return min(MOST_SHARE, eps * (OPERATIONS + 2 / (1 - _largest_decay(options))))


def float32_scalar_share(options: Mapping[str, Any]) -> float:
    """The share of an update that can be lost by working out its scalars, such as `beta**step`, in float32.

    A beta in [0.5, 1) is rounded by up to 2**-25, so `1 - beta**step` is off by a share of up to
    `2**-25 / (1 - beta)`. Terms of the size `1 / (1 - beta)` may then be subtracted to leave a number near 1,
    as in RAdam's rectification, which magnifies the error by that factor again.
    """
    return min(MOST_SHARE, FLOAT32 / 4 / (1 - _largest_decay(options)) ** 2)


def _largest_decay(options: Mapping[str, Any]) -> float:
    values = [
        x for value in options.values() for x in (value if isinstance(value, tuple | list) else [value])
    ]
    return max((x for x in values if isinstance(x, float) and 0 < x < 1), default=0.0)


def epsilon(dtypes: Iterable[torch.dtype]) -> float:
    """The coarsest spacing among the dtypes."""
    return max([FLOAT32, *(torch.finfo(x).eps for x in dtypes if x.is_floating_point or x.is_complex)])


def perturbed(inputs: Tensors, eps: float) -> Iterator[Tensors]:
    """Copies of the inputs, with each value moved by up to two roundings: of `eps`, or of its own dtype."""
    generator = torch.Generator().manual_seed(0)

    def perturb(x: Tensor) -> Tensor:
        own = max(eps, epsilon([x.dtype]))
        factor = 1 + own * (4 * torch.rand(x.shape, generator=generator, dtype=torch.float64) - 2)
        return (x * factor.to(x.device)).to(x.dtype)

    starts, gradients = inputs
    for _ in range(NOISE_RUNS):
        yield (
            [perturb(x) for x in starts],
            [[x if x is None else perturb(x) for x in row] for row in gradients],
        )


class OperationLog(TorchDispatchMode):
    """Counts what torch computes, and collects the dtypes."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.dtypes: set[torch.dtype] = set()
        self.operations = 0
        self.work = 0
        """Elements that were written. A product or a decomposition of matrices counts for more."""
        self.longest_kernel = 0
        """The operations of the longest Triton kernel that was emulated."""
        self.complex_sign = False
        self.largest_float32 = 0
        """The elements of the largest float32 tensor."""
        self.decomposes = False
        """Whether it finds a basis, by a QR, an eigenvalue or a singular value decomposition."""
        self.favours_a_sign = False
        """Whether it calls a function that only a rule with a reason to tell the signs apart would use."""
        self.follows_an_order = False
        """Whether it calls one whose result depends on the order of the elements, or is one of many."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.operations += 1
        result, name = func(*args, **(kwargs or {})), func.overloadpacket.__name__
        made = [x for x in tree_leaves(result) if isinstance(x, Tensor)]
        self.dtypes.update(x.dtype for x in made)
        self.largest_float32 = max(
            [self.largest_float32, *(x.numel() for x in made if x.dtype == torch.float32)]
        )
        self.work += sum(x.numel() for x in made)
        self.favours_a_sign |= bool(re.fullmatch(r"_?(softmax|relu|exp|sigmoid|amin|aminmax)_?", name))
        self.follows_an_order |= bool(_ORDERED.search(name))
        self.decomposes |= bool(re.match(r"_?linalg_(qr|eig|svd)", name))
        if re.match(r"(add|badd|b)?b?mm$|_?linalg_(?!vector_norm)", name):
            operands = [x for x in (*args, *made) if isinstance(x, Tensor) and x.dim() > 1]
            self.work += max((x.numel() * min(x.shape[-2:]) for x in operands), default=0) // 8
        if func.overloadpacket in (torch.ops.aten.sgn, torch.ops.aten.sgn_):
            self.complex_sign |= result.is_complex()
        return result
