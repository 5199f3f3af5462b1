"""Optional: it needs `transformers`, and downloads distilgpt2 from the Hugging Face hub."""

import inspect
import os

import numpy as np
import pytest
import torch

from truestep.bench.converge import noise_band
from truestep.impl import optim

pytestmark = pytest.mark.skipif(not os.environ.get("TRUESTEP_TEST_MODEL"), reason="run by make test-model")
MODEL = "distilbert/distilgpt2"


@pytest.mark.parametrize(("name", "lr"), [("AdamW", 5e-5), ("Adadelta", 0.02)])
def test_distilgpt2_follows_torchs_loss_curve(name, lr):
    """Within the noise band that `truestep converge` would allow."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokens = AutoTokenizer.from_pretrained(MODEL)(inspect.getsource(inspect.Signature.bind) * 9).input_ids
    batches = torch.tensor(tokens[: 6 * 48]).view(6, 1, 48).repeat(5, 1, 1)

    def curve(cls, stretch=0.0, **flags):
        model = AutoModelForCausalLM.from_pretrained(MODEL).eval()  # Without dropout.
        optimizer, losses = cls(model.parameters(), lr=lr * (1 + stretch), **flags), []
        for batch in batches:
            optimizer.zero_grad()
            losses.append(model(batch, labels=batch).loss)
            losses[-1].backward()
            optimizer.step()
        return torch.stack(losses).detach().double().numpy()

    ours, theirs = curve(getattr(optim, name), fused=True), curve(getattr(torch.optim, name))
    disturbed = [curve(getattr(torch.optim, name), x) for x in (noise_band.STRETCH, -noise_band.STRETCH)]
    allowed, gaps = noise_band.allowed_gaps(theirs, disturbed), np.abs(ours - theirs)
    print(f"{name}: {ours[0]:.3f} to {ours[-1]:.3f}, at most {gaps.max():.1e} from torch's")
    print(f"That is at most {(gaps / allowed).max():.2f} of the band, which ends at {allowed[-1]:.1e}")
    assert len(ours) == 30
    assert ours[-6:].mean() < ours[:6].mean() / 2
    assert (gaps <= allowed).all()
