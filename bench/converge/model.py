"""A small character-level transformer, and its text: the language reference that ships with Python."""

import functools
from collections.abc import Iterator
from pydoc_data.topics import topics

import torch
from torch import Tensor, nn

BATCH, CONTEXT, WIDTH, LAYERS, HEADS = 8, 32, 128, 2, 4
_CHARACTERS = 128
_HELD_OUT = 0.1


class CharacterModel(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.characters, self.places = nn.Embedding(_CHARACTERS, WIDTH), nn.Embedding(CONTEXT, WIDTH)
        self.blocks = nn.Sequential(*(_Block() for _ in range(LAYERS)))
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, _CHARACTERS))

    def forward(self, text: Tensor) -> Tensor:
        """The mean loss of predicting each character from those before it."""
        logits = self.head(self.blocks(self.characters(text[:, :-1]) + self.places.weight))
        return nn.functional.cross_entropy(logits.flatten(0, 1), text[:, 1:].flatten())


class _Block(nn.Module):
    """It is smooth and has no dropout, so that two runs differ by their optimizers alone."""

    def __init__(self) -> None:
        super().__init__()
        self.project = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH, bias=False))
        self.mix = nn.Linear(WIDTH, WIDTH)
        wide = 4 * WIDTH
        self.mlp = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, wide), nn.GELU(), nn.Linear(wide, WIDTH)
        )

    def forward(self, x: Tensor) -> Tensor:
        query, key, value = self.project(x).unflatten(2, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        attended = nn.functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.mix(attended.transpose(1, 2).flatten(2))
        return torch.add(x, self.mlp(x))


def batches(seed: int, device: str, *, held_out: bool = False) -> Iterator[Tensor]:
    """Passages from random places, without end."""
    split = int(len(_text()) * (1 - _HELD_OUT))
    passages = (_text()[split:] if held_out else _text()[:split]).unfold(0, CONTEXT + 1, 1)
    generator = torch.Generator().manual_seed(seed)
    while True:
        yield passages[torch.randint(len(passages), (BATCH,), generator=generator)].to(device)


@functools.cache
def _text() -> Tensor:
    text = " ".join(" ".join(topics[name].split()) for name in sorted(topics))
    return torch.frombuffer(bytearray(text.encode("ascii", "replace")), dtype=torch.uint8).long()
