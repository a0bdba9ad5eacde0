"""Ways to decode. Each prepares a model, and returns a function that gives a fresh cache of a context."""

from contextlib import contextmanager, nullcontext
from functools import partial

import torch
from shapes import NEW_TOKENS, ON_GPU, pattern_of
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface, DynamicCache, StaticCache

import flexdkv
from flexdkv.evaluation.packing import pack_context


def _filled(cache, context, batch):
    for layer, (k, v) in enumerate(context):
        cache.update(k.expand(batch, -1, -1, -1), v.expand(batch, -1, -1, -1), layer)
    return cache


@contextmanager
def stock(model, context, batch, kept_at=None, backend=None):
    with sdpa_kernel(backend) if backend else nullcontext():
        yield lambda: _filled(DynamicCache(config=model.config), context, batch)


@contextmanager
def stock_static(model, context, batch, kept_at=None):
    """transformers' own compiled path: on a GPU, `generate` captures a static cache in a CUDA graph."""
    cache = StaticCache(model.config, context[0][0].shape[2] + 2 * NEW_TOKENS)

    def refilled():
        cache.reset()
        return _filled(cache, context, batch)

    yield refilled


@contextmanager
def packed(model, context, batch, kept_at=None, *, dense=False, kv_dtype=None):
    """With `dense`, the compiled dense baseline: the same graph and kernel, and nothing pruned."""
    pattern = pattern_of(model).at(1) if dense else pattern_of(model, kept_at)
    flexdkv.patch(model, pattern, kv_dtype=kv_dtype)
    try:
        yield lambda: pack_context(model, context, [pattern] * batch)
    finally:
        flexdkv.unpatch(model)


class RecopiedCache(DynamicCache):
    """The reference implementation's way: heads end to end in one tensor, copied whole at every token."""

    def __init__(self, context, pattern):
        super().__init__()
        self.seen = context[0][0].shape[2]
        masks = [pattern.token_mask(self.seen, layer).to(k.device) for layer, (k, _) in enumerate(context)]
        self.flat = [[k[0][mask], v[0][mask]] for (k, v), mask in zip(context, masks, strict=True)]
        self.lengths = [mask.sum(1).tolist() for mask in masks]
        self.ends = [torch.nn.functional.pad(mask.sum(1).cumsum(0), (1, 0)).int() for mask in masks]

    def get_seq_length(self, layer_idx=0):
        return self.seen

    def update(self, k, v, layer, *args, **kwargs):
        for which, new in enumerate((k[0], v[0])):
            heads = zip(self.flat[layer][which].split(self.lengths[layer]), new, strict=True)
            self.flat[layer][which] = torch.cat([part for pair in heads for part in pair])
        self.lengths[layer] = [length + 1 for length in self.lengths[layer]]
        self.ends[layer] += torch.arange(len(self.ends[layer]), device=k.device, dtype=torch.int32)
        self.seen += layer == len(self.flat) - 1
        return self.flat[layer], (self.lengths[layer], self.ends[layer])

    @property
    def nbytes(self):
        return sum(x.nbytes for pair in self.flat for x in pair)


def _variable_length_attention(module, q, flat, sizes, mask, scaling, **kwargs):
    (k, v), (lengths, ends) = flat, sizes
    groups = q.view(len(lengths), -1, q.shape[-1])  # a KV head's query heads are its sequence of queries
    if ON_GPU:
        from torch.nn.attention.varlen import varlen_attn

        starts = torch.arange(len(ends), device=q.device, dtype=torch.int32) * groups.shape[1]
        sizes = starts, ends, groups.shape[1], max(lengths)
        out = varlen_attn(groups.reshape(-1, 1, q.shape[-1]), k[:, None], v[:, None], *sizes, scale=scaling)
    else:
        heads = zip(groups, k.split(lengths), v.split(lengths), strict=True)
        out = torch.cat(
            [scaled_dot_product_attention(*(x[None, None] for x in head), scale=scaling) for head in heads]
        )
    return out.view(1, 1, -1, q.shape[-1]), None


@contextmanager
def recopied(model, context, batch, kept_at=None):
    assert batch == 1, "the reference has no batches"
    pattern = pattern_of(model, kept_at)
    AttentionInterface.register("variable_length", _variable_length_attention)
    model.set_attn_implementation("variable_length")
    try:
        yield lambda: RecopiedCache(context, pattern)
    finally:
        model.set_attn_implementation("sdpa")


CONTENDERS = {
    "stock": stock,
    "reference-way": recopied,
    "compiled-dense": partial(packed, dense=True),
    "flexdkv": packed,
    "flexdkv-int8": partial(packed, kv_dtype="int8"),
    "flexdkv-fp8": partial(packed, kv_dtype="fp8"),
    "flexdkv-int4": partial(packed, kv_dtype="int4"),
}
if ON_GPU:
    CONTENDERS |= {
        "stock-flash": partial(stock, backend=SDPBackend.FLASH_ATTENTION),
        "stock-static": stock_static,
    }


def cache_bytes(cache):
    if hasattr(cache, "nbytes"):
        return cache.nbytes
    return sum(layer.keys.nbytes + layer.values.nbytes for layer in cache.layers)
