"""Prints how much longer a new process's first `generate` takes than its second."""

import json
import time

from measuring import synchronised
from shapes import MAIN_SHAPE, load, pattern_of, prompt

import flexdkv

model = load(MAIN_SHAPE)
pattern = pattern_of(model)
start = time.perf_counter()
flexdkv.patch(model, pattern)
synchronised(model.generate)(prompt(512), max_new_tokens=4)
first = time.perf_counter()
synchronised(model.generate)(prompt(512), max_new_tokens=4)
print(json.dumps({"compile_s": (first - start) - (time.perf_counter() - first)}))
