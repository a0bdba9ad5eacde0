"""The models, lengths and patterns that the benchmarks run on. GPU models have random weights."""

import functools

import torch
from transformers import AutoModelForCausalLM, LlamaConfig, Qwen2Config

from flexdkv import Pattern
from flexdkv.hf.support import inspect_model
from flexdkv.pattern.sources import shipped_pattern

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
ON_GPU = DEVICE == "cuda"
SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CPU_MODELS = {
    "smollm2-135m": SMALL_MODEL,
    "granite-350m": "ibm-granite/granite-4.0-350m",
    "smollm2-1.7b": "HuggingFaceTB/SmolLM2-1.7B-Instruct",
}


def _config(kind, vocabulary, hidden, intermediate, layers, heads, kv_heads, window):
    return kind(
        vocab_size=vocabulary,
        hidden_size=hidden,
        intermediate_size=intermediate,
        num_hidden_layers=layers,
        num_attention_heads=heads,
        num_key_value_heads=kv_heads,
        max_position_embeddings=window,
        eos_token_id=None,
    )


GPU_SHAPES = {
    "llama-3.1-8b": _config(LlamaConfig, 128_256, 4096, 14336, 32, 32, 8, 131_072),
    "qwen2.5-7b": _config(Qwen2Config, 152_064, 3584, 18944, 28, 28, 4, 131_072),
    "llama-2-7b": _config(LlamaConfig, 32_000, 4096, 11008, 32, 32, 32, 32_768),
}
if ON_GPU:
    KEEP, NEW_TOKENS = 0.346, 256
    LENGTHS = {
        name: [n for n in (16, 1024, 8192, 32_768, 131_072) if n <= config.max_position_embeddings]
        for name, config in GPU_SHAPES.items()
    }
else:
    KEEP, NEW_TOKENS = 0.35, 32
    LENGTHS = {f"smollm2-135m-{dtype}": [16, 1024, 3072, 7168] for dtype in ("bfloat16", "float32")}
MAIN_SHAPE = next(iter(LENGTHS))
LONGEST = LENGTHS[MAIN_SHAPE][-1]


@functools.lru_cache(maxsize=1)
def load(shape, weights=None):
    """`weights="int8"` quantises them with torchao."""
    if not ON_GPU:
        name, _, dtype = shape.rpartition("-")
        model = AutoModelForCausalLM.from_pretrained(CPU_MODELS[name], dtype=dtype)
        model.generation_config.eos_token_id = None  # so that every answer has the same length
    else:
        with torch.device(DEVICE):
            model = AutoModelForCausalLM.from_config(GPU_SHAPES[shape], dtype=torch.bfloat16).eval()
    if weights:
        from torchao.quantization import Int8WeightOnlyConfig, quantize_

        quantize_(model, Int8WeightOnlyConfig())
    return model


def pattern_of(model, length=None):
    """KEEP of the bytes at `length` or the longest, unevenly across heads: the learned pattern, or a random one."""
    if model.name_or_path == SMALL_MODEL:
        return shipped_pattern(SMALL_MODEL).at(KEEP, length or LONGEST)
    architecture, generator = inspect_model(model), torch.Generator().manual_seed(0)
    shape = architecture.layers, architecture.kv_heads, model.config.max_position_embeddings // 128 - 9
    scores = torch.rand(shape, generator=generator) + torch.rand(*shape[:2], 1, generator=generator)
    return Pattern(torch.ones(shape), scores=scores, architecture=architecture).at(KEEP, length)


def prompt(length, batch=1):
    return torch.randint(100, 30_000, (batch, length), generator=torch.Generator().manual_seed(0)).to(DEVICE)


def random_context(model, length):
    """Stands in for a prefill where only decoding is timed."""
    architecture = inspect_model(model)
    k, v = torch.randn(2, 1, architecture.kv_heads, length, architecture.head_dim, device=DEVICE).to(
        model.dtype
    )
    return [(k, v)] * architecture.layers
