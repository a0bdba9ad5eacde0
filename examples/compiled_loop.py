"""A decoding loop of your own, with the whole model in one graph."""

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import flexdkv


@torch.no_grad()
def greedy(model, ids, new_tokens):
    step = torch.compile(model.forward, fullgraph=True, mode="reduce-overhead")
    cache = flexdkv.prefill(model, ids[:, :-1])
    cache.reserve(new_tokens)  # a graph cannot allocate pages, so make room first
    token, answer = ids[:, -1:].clone(memory_format=torch.contiguous_format), []
    for _ in range(new_tokens):
        token = step(token, cache=cache).logits.argmax(-1)
        answer.append(token)
    return torch.cat(answer, 1)


if __name__ == "__main__":
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = flexdkv.patch(AutoModelForCausalLM.from_pretrained(name).to(device))
    tokenizer = AutoTokenizer.from_pretrained(name)
    ids = tokenizer("The keeper climbed the tower and", return_tensors="pt").input_ids.to(device)
    print("Compiling the whole model, which takes minutes the first time")
    print(tokenizer.decode(greedy(model, ids, 30)[0]))
