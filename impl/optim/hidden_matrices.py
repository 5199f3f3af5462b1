"""Which parameters Muon is meant for: the weights of hidden layers, and no embedding or output head.

Each function knows more than the one before it. AdamW is right for anything, so doubtful cases go there.
"""

import re
from collections import Counter
from collections.abc import Sequence

from torch import Tensor, nn

_TABLE = re.compile(
    r"""
    (^|[._])(embs?|embed|embeddings?)(_\w+|\d+)?(\.\w+)?$  # Or a layer directly inside one.
    | (^|[._])(wte|wpe|pos|positions?|tokens?|bias|norm|layernorm|ln|shared)(_table|_?\d+)?$
    """,
    re.IGNORECASE | re.VERBOSE,
)
_HEAD = re.compile(
    r"(^|[._])(head|head\.fc|classifier|score|logits|unembed|embed_out)$|^output$", re.IGNORECASE
)
_IN_A_BLOCK = re.compile(r"\w\.\d+\.[a-z].*\.weight$", re.IGNORECASE)
"""As "layers.11.mlp.down_proj.weight" is. Such a model's head is tied, or it has none."""
_WITHOUT_MATRICES = (nn.Embedding, nn.EmbeddingBag, nn.LayerNorm, nn.RMSNorm)


def by_shape(param: Tensor) -> bool:
    """A real matrix, or the kernel of a 2-D or 3-D convolution that is not depthwise.

    Three dimensions may be a kernel, a stack of experts or a positional embedding.
    """
    return param.dim() in (2, 4, 5) and min(param.shape[:2]) > 1 and not param.is_complex()


def by_name(name: str) -> bool:
    layer = name.removesuffix(".weight")
    return not (_TABLE.search(layer) or _HEAD.search(layer))


def in_named(params: Sequence[tuple[str, Tensor]]) -> set[Tensor]:
    """For all of a model's parameters, in its order. If no name says so, the head is the last layer."""
    hidden = {param for name, param in params if by_shape(param) and by_name(name)}
    return hidden - _unnamed_head(params)


def in_module(model: nn.Module) -> set[Tensor]:
    """This also knows the layers' types, tied weights, and the head that a Transformers model declares."""
    params, modules = list(model.named_parameters()), list(model.modules())
    in_1d = (x for module in modules if isinstance(module, nn.Conv1d) for x in module.parameters())
    kernels = {x for x in in_1d if x.dim() == 3 and min(x.shape[:2]) > 1}
    hidden = {x for name, x in params if by_name(name) and (by_shape(x) or x in kernels)}
    owners = Counter(x for module in modules for x in module.parameters(recurse=False))
    tables = {x for module in modules if isinstance(module, _WITHOUT_MATRICES) for x in module.parameters()}
    tied = {x for x, count in owners.items() if count > 1}
    declared = model.get_output_embeddings() if hasattr(model, "get_output_embeddings") else None  # type: ignore[operator]
    head = set(declared.parameters()) if declared is not None else (tied & tables) or _unnamed_head(params)
    return {x for x in hidden - tables - tied - head if not x.is_complex()}


def _unnamed_head(params: Sequence[tuple[str, Tensor]]) -> set[Tensor]:
    weights = [(name, x) for name, x in params if x.dim() > 1 and name.endswith(".weight")]
    if any(_HEAD.search(name.removesuffix(".weight")) for name, _ in weights):
        return set()
    return {x for name, x in weights[-1:] if not _IN_A_BLOCK.search(name)}
