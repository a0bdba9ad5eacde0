"""The README's question on the real SmolLM2, through the interpreted CUDA kernels. It takes minutes.

TRITON_INTERPRET=1 PYTHONPATH=tests python tests/cuda/readme_question.py
"""

from pathlib import Path

import torch
from rig import on_card
from transformers import AutoModelForCausalLM, AutoTokenizer

import flexdkv
from flexdkv.hf.prompt import render

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
LOGBOOK = Path(__file__).parents[2] / "examples" / "logbook.txt"
DENSE_BYTES = 30 * 2 * 3 * 64 * 4  # for each token


def main():
    tokenizer = AutoTokenizer.from_pretrained(NAME)
    model = AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32)
    document = "\n".join(LOGBOOK.read_text().splitlines()[66:99])  # the interpreter's time goes by pages
    ids, context = render(tokenizer, document, "What is the code for the fuel store?")
    # Each decoded token is slow, so the answer's first words are given.
    ids = torch.tensor([ids + tokenizer.encode("The code for the fuel store is")])

    def answer(compile):
        flexdkv.patch(model, compile=compile)
        cache = flexdkv.prefill(model, ids[:, :context])
        print(cache, f"of a dense {context * DENSE_BYTES / 1e6:.1f} MB", flush=True)
        assert cache.nbytes < 0.9 * context * DENSE_BYTES
        output = model.generate(ids, cache=cache, max_new_tokens=5, do_sample=False)
        return tokenizer.decode(output[0, ids.shape[1] :])

    on_cpu = answer(compile=False)
    with on_card("L4", multiprocessors=1) as gpu:
        on_gpu = answer(compile=True)
    print(f"CPU: {on_cpu!r}. CUDA kernels: {on_gpu!r}, from {len(gpu.templates())} FlexAttention launches.")
    assert on_gpu == on_cpu == " 7294"


if __name__ == "__main__":
    main()
