"""`flexdkv ask` as a plain transformers script: MODEL FILE NEW_TOKENS QUESTION..."""

import atexit
import copy
import gc
import sys
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from flexdkv.hf.prompt import render

atexit.register(gc.freeze)  # as the command does
name, file, new_tokens, *questions = sys.argv[1:]
tokenizer = AutoTokenizer.from_pretrained(name)
model = AutoModelForCausalLM.from_pretrained(name).to("cuda" if torch.cuda.is_available() else "cpu")
document, cache = Path(file).read_text().strip(), None
for question in questions:
    tokens, boundary = render(tokenizer, document, question)
    ids = torch.tensor([tokens], device=model.device)
    with torch.no_grad():
        cache = cache or model(ids[:, :boundary], logits_to_keep=1).cache
    answer = model.generate(ids, cache=copy.deepcopy(cache), max_new_tokens=int(new_tokens), do_sample=False)
    print(tokenizer.decode(answer[0, len(tokens) :], skip_special_tokens=True))
