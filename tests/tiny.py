"""Tiny random models and patterns."""

import torch
from hypothesis import strategies as st
from transformers import AutoConfig, AutoModelForCausalLM

from flexdkv import Pattern

VOCABULARY = 97


def tiny_model(family="llama", *, device="cpu", seed=0, **overrides):
    sizes = {
        "vocab_size": VOCABULARY,
        "hidden_size": 64,
        "intermediate_size": 96,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 16,
        "max_position_embeddings": 8192,
        "initializer_range": 0.2,  # sharp enough attention that one wrong token shows
        "pad_token_id": 0,
        "bos_token_id": None,
        "eos_token_id": None,
    }
    torch.manual_seed(seed)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **sizes | overrides))
    return model.to(device).eval()


def random_pattern(layers=2, kv_heads=2, bins=40, *, block=8, sink=4, recent=16, keep=0.4, seed=0):
    scores = torch.rand(layers, kv_heads, bins, generator=torch.Generator().manual_seed(seed))
    return Pattern(scores > 1 - keep, block, sink, recent, scores=scores)


def random_ids(length, batch=1, *, seed=0, device="cpu"):
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(1, VOCABULARY, (batch, length), generator=generator).to(device)


@st.composite
def patterns(draw, layers=None, kv_heads=None):
    return random_pattern(
        layers or draw(st.integers(1, 3)),
        kv_heads or draw(st.integers(1, 3)),
        draw(st.integers(1, 40)),
        block=draw(st.sampled_from([1, 3, 16, 64, 128])),
        sink=draw(st.sampled_from([0, 1, 4, 128])),
        recent=draw(st.sampled_from([0, 1, 17, 128])),
        keep=draw(st.sampled_from([0.0, 0.3, 0.7, 1.0])),
        seed=draw(st.integers(0, 99)),
    )


def left_padded(rows):
    """Ids and attention mask for sequences of different lengths."""
    ids = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_side="left")
    return ids, (ids != 0).long()
