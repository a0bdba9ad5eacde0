"""The caches in `saved/`. Each release that changes the format runs this once, to add files of its own.

Beside them goes a file of the logits that the release gave for the tokens that follow.
"""

import sys
from pathlib import Path

import torch
from safetensors.torch import save_file
from tiny import left_padded, random_ids, random_pattern, tiny_model

import flexdkv

SAVED = Path(__file__).parent / "saved"
SLIDING = {
    "family": "gemma3_text",
    "layer_types": ["sliding_attention", "full_attention"],
    "sliding_window": 64,
}
CASES = {  # the model's configuration, and the arguments of `patch`
    "sliding": (SLIDING, {"pattern": random_pattern(), "keep": 0.5}),
    "int8": ({}, {"pattern": random_pattern(), "kv_dtype": "int8"}),
    "fp8": ({}, {"pattern": random_pattern(), "kv_dtype": "fp8"}),
    "int4": ({}, {"pattern": random_pattern(keep=0.8), "kv_dtype": "int4"}),
    "residual": ({}, {"pattern": flexdkv.ResidualKV(full_layers=(0,))}),
    "depth": ({}, {"pattern": flexdkv.FreqDepthKV()}),
}


def model_for(case):
    config, arguments = CASES[case]
    return flexdkv.patch(tiny_model(**config, initializer_range=0.08), **arguments, compile=False)


@torch.no_grad()
def continued(model, cache):
    """Logits after a crop, a question and a step, and then after enough turns for a codec to code more."""
    cache.crop(-2)
    passes = random_ids(145, 3, seed=2).split([3, 1, *[20] * 7, 1], 1)
    logits = [model(ids, cache=cache).logits for ids in passes]
    return torch.cat([*logits[:2], logits[-1]], 1)


@torch.no_grad()
def write(version):
    logits = {}
    for case in CASES:
        model, (ids, mask) = model_for(case), left_padded([random_ids(n, seed=n)[0] for n in (350, 5)])
        cache = flexdkv.prefill(model, ids, mask)
        cache.batch_select_indices(torch.tensor([0, 1, 0]))
        model(random_ids(6, 3, seed=1), cache=cache)
        cache.save(SAVED / f"cache-v{version}-{case}.safetensors")
        logits[case] = continued(model, cache)
    save_file(logits, SAVED / f"logits-v{version}.safetensors")


if __name__ == "__main__":
    write(int(sys.argv[1]))
