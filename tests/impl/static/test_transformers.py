"""Optional: small, randomly initialised models of `transformers`, trained beside eager copies."""

import contextlib
import os

import program_steps
import pytest
import torch

pytestmark = [
    pytest.mark.skipif(not os.environ.get("TRUESTEP_TEST_MODEL"), reason="run by make test-model"),
    pytest.mark.filterwarnings("ignore"),
]

SIZES = {"vocab_size": 20, "hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
SIZES |= {"intermediate_size": 8, "max_position_embeddings": 16, "pad_token_id": 0}
GROUPED = {"num_key_value_heads": 1, "head_dim": 4}
BOTH_WAYS = {"decoder_layers": 1, "decoder_attention_heads": 2, "encoder_ffn_dim": 8, "decoder_ffn_dim": 8}
IMAGES = {"image_size": 8, "patch_size": 4}
MODELS = {
    "albert": {"embedding_size": 4},
    "bart": BOTH_WAYS,
    "bert": {},
    "bloom": {},
    "convnext": {"num_stages": 1, "hidden_sizes": [8], "depths": [2], "drop_path_rate": 0.5, **IMAGES},
    "distilbert": {"hidden_dim": 8},
    "electra": {"embedding_size": 4},
    "gemma2": GROUPED,
    "gpt2": {"pad_token_id": None},  # Or it searches its input for padding.
    "gpt_neox": {},
    "llama": GROUPED,
    "mistral": GROUPED,
    "mixtral": GROUPED | {"num_local_experts": 2},
    "opt": {"ffn_dim": 8, "word_embed_proj_dim": 8},
    "phi": {},
    "qwen2": GROUPED,
    "resnet": {"embedding_size": 4, "hidden_sizes": [8], "depths": [1], **IMAGES},
    "roberta": {},
    "t5": {"d_kv": 4, "d_ff": 8, "num_decoder_layers": 1},
    "vit": IMAGES,
}
REFUSED = {
    "bloom": (program_steps.Refused, "custom autograd function"),
    "mixtral": (RuntimeError, "recording aten._grouped_mm"),  # torch's fake kernel takes only bfloat16.
}
READ_THE_MASK = ("albert", "bart", "bert", "distilbert", "electra", "roberta", "t5")


@pytest.mark.parametrize("training", [True, False], ids=["train", "eval"])
@pytest.mark.parametrize("name", MODELS)
def test_a_model_trains_as_it_does_eagerly_or_is_refused(name, training):
    with expecting(REFUSED.get(name)):
        compare(name, training)


@pytest.mark.parametrize("name", [x for x in MODELS if "image_size" not in MODELS[x]])
def test_with_an_attention_mask_too(name):
    refusal = (program_steps.Refused, "needs the numbers") if name in READ_THE_MASK else REFUSED.get(name)
    with expecting(refusal):
        compare(name, training=True, masked=True)


def expecting(refusal):
    return pytest.raises(refusal[0], match=refusal[1]) if refusal else contextlib.nullcontext()


def compare(name, training, masked=False, free=()):
    import transformers

    config = transformers.AutoConfig.for_model(name, **SIZES | MODELS[name])
    options = {"attn_implementation": "eager"} if masked else {}

    def body(model, x, mask=None):
        more = {"decoder_input_ids": x} if config.is_encoder_decoder else {}
        return model(x, **more, **({} if mask is None else {"attention_mask": mask})).last_hidden_state

    def feed(batch):
        if "image_size" in MODELS[name]:
            return [torch.randn(batch, 3, 8, 8)]
        return [torch.randint(1, 20, (batch, 5)), *[torch.arange(5).expand(batch, 5).lt(4).long()] * masked]

    feeds = [feed(x) for x in ((2, 3, 4) if free else (2, 2, 2))]
    program_steps.compare(
        lambda: transformers.AutoModel.from_config(config, **options).train(training),
        body,
        feeds,
        free=free,
        rtol=1e-3,
        atol=1e-4,
    )
