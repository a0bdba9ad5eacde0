"""The dense reference: the specification's rule, one token at a time, and attention under a full mask.

It shares no code with flexdkv.
"""

import copy
import gc
from types import FunctionType, ModuleType

import torch
from transformers import AttentionInterface


def keeps(bits, block, sink, recent, context, token):
    """Whether a head with these bits keeps a context token."""
    distance = context - 1 - token
    if token < sink or distance < recent:
        return True
    bin_index = (distance - recent) // block
    return bin_index >= len(bits) or bool(bits[bin_index])


def kept_mask(pattern, layer, context):
    geometry = pattern.block, pattern.sink, pattern.recent
    heads = pattern.bits[layer].tolist()
    return torch.tensor([[keeps(bits, *geometry, context, t) for t in range(context)] for bits in heads])


def dense_attention(q, k, v, allowed, scale, softcap=None):
    """q [Hq, Q, D] on k, v [Hkv, T, D] under allowed [Hkv, Q, T], in float64."""
    group = len(q) // len(k)
    k, v, allowed = (x.repeat_interleave(group, 0) for x in (k.double(), v.double(), allowed))
    logits = q.double() @ k.mT * scale
    if softcap:
        logits = softcap * torch.tanh(logits / softcap)
    return logits.masked_fill(~allowed.to(q.device), -torch.inf).softmax(-1) @ v


class Reference:
    """An unpatched copy of a model, in which tokens after a turn do not see the turn's pruned tokens."""

    def __init__(self, model, pattern=None, kept=None):
        AttentionInterface.register("masked_reference", _attention)
        self.model = copy.deepcopy(model)
        self.model.set_attn_implementation("masked_reference")
        self.kept = kept or (lambda layer, context: kept_mask(pattern, layer, context))

    @torch.no_grad()
    def logits(self, ids, turns, evictions=()):
        """[T, vocabulary] for one unpadded sequence. `turns` lists the (start, end) of each pruned turn.

        `evictions` lists a position, and the tokens before it that stay from there on: bool [layers, heads, position].
        """
        return self.model(ids[None], use_cache=False, reference=(self.kept, turns, evictions)).logits[0]

    def greedy(self, ids, turns, new_tokens):
        for _ in range(new_tokens):
            ids = torch.cat([ids, self.logits(ids, turns)[-1:].argmax(-1)])
        return ids


def _attention(module, q, k, v, mask, *, reference, scaling, softcap=None, sliding_window=None, **kwargs):
    kept, turns, evictions = reference
    length = q.shape[2]
    allowed = torch.ones(k.shape[1], length, length, dtype=torch.bool).tril()
    if sliding_window:
        allowed = allowed.triu(1 - sliding_window)
    else:
        for start, end in turns:
            allowed[:, end:, start:end] &= kept(module.layer_idx, end - start)[:, None]
        for position, left in evictions:
            allowed[:, position:, :position] &= left[module.layer_idx, :, None]
    return dense_attention(q[0], k[0], v[0], allowed, scaling, softcap).to(q.dtype).transpose(0, 1)[
        None
    ], None


def assert_close(actual, expected):
    """For float32 logits of a tiny model, which one wrongly kept or dropped token moves by far more."""
    torch.testing.assert_close(actual, expected, atol=3e-4, rtol=1e-4)


def generate_logits(model, *args, **kwargs):
    """The sequences, the logits [B, new tokens, vocabulary] and the cache of a `generate` call."""
    output = model.generate(*args, output_logits=True, return_dict_in_generate=True, **kwargs)
    return output.sequences, torch.stack(output.logits, 1), output.cache


def assert_generates(model, reference, ids, turns, new_tokens=4, **kwargs):
    """Every step's logits are the reference's, for one unpadded prompt [1, T]."""
    sequences, logits, cache = generate_logits(model, ids, max_new_tokens=new_tokens, **kwargs)
    for sequence, own in zip(sequences, logits, strict=True):
        assert_close(own, reference.logits(sequence, turns)[ids.shape[1] - 1 : -1])
    return sequences, cache


def storage_bytes(root):
    """The bytes of every tensor that can be reached from an object, found without its help."""
    storages, visited, queue = {}, set(), [root]
    while queue:
        item = queue.pop()
        if id(item) in visited or isinstance(item, (type, ModuleType, FunctionType)):
            continue
        visited.add(id(item))
        if isinstance(item, torch.Tensor):
            storages[item.untyped_storage().data_ptr()] = item.untyped_storage().nbytes()
        else:
            queue += gc.get_referents(item)
    return sum(storages.values())
