"""One of the two processes of the tensor-parallel test."""

import sys

import torch.distributed as dist
from pages import stored
from reference import Reference, assert_generates
from tiny import random_ids, random_pattern
from transformers import AutoModelForCausalLM
from transformers.distributed import DistributedConfig

import flexdkv

folder, pattern, ids = sys.argv[1], random_pattern(), random_ids(300)
reference = Reference(AutoModelForCausalLM.from_pretrained(folder), pattern)
model = AutoModelForCausalLM.from_pretrained(folder, distributed_config=DistributedConfig(tp_size=2))
for compiled in (False, True):
    flexdkv.patch(model, pattern, compile=compiled)
    _, cache = assert_generates(model, reference, ids, [(0, 300)])
cache = flexdkv.prefill(model, ids)
rank = dist.get_rank()
assert stored(cache)[:, 0].equal(pattern.token_mask(300)[:, rank])
cache.save(f"{folder}/rank{rank}")
dist.destroy_process_group()
