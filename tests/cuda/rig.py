"""Runs flexdkv on a fake card. Tensors stay on the CPU, and move to the card for each compiled call."""

import warnings
from contextlib import contextmanager
from functools import partial
from unittest.mock import patch

import torch
from fake_gpu import CARDS, pretend
from reference import Reference
from tiny import random_pattern, tiny_model
from torch import nn
from torch.nn.utils.stateless import _reparametrize_module

import flexdkv
from flexdkv import devices
from flexdkv.engine import compile
from flexdkv.learning import attention as learner


@contextmanager
def on_card(name, **changes):
    card, compiled = CARDS[name]._replace(**changes), compile._compiled
    described = devices.Card(card.capability, card.multiprocessors, card.shared_memory)
    with (
        pretend(card) as gpu,
        patch.object(devices, "card_of", lambda device: described),
        patch.object(compile, "_compiled", lambda *key: partial(_call, gpu, compiled(*key))),
        patch.object(learner, "_compiled_read", lambda: gpu.with_gradients(learner._read_context)),
        warnings.catch_warnings(),
        torch.no_grad(),
    ):
        warnings.filterwarnings("error", "torch.compile cannot trace")
        yield gpu


def make_pair(
    family="llama", *, width=64, group=4, dtype=torch.float16, method=None, kv_dtype=None, **config
):
    """A patched model and its reference. It has one layer unless told, since all layers share a graph."""
    sizes = {"head_dim": width, "num_attention_heads": 2 * group, "num_hidden_layers": 1} | config
    model = tiny_model(family, hidden_size=16 * group, initializer_range=0.2, **sizes).to(dtype)
    pattern = random_pattern(model.config.num_hidden_layers) if method is None else method
    reference = Reference(model, pattern)
    reference.model.float()
    return flexdkv.patch(model, pattern, kv_dtype=kv_dtype), reference


def users_step(gpu, model):
    """`torch.compile` over a whole model, as a function of ids and a cache that gives logits."""
    compiled = torch.compile(lambda model, ids, cache: model(ids, cache=cache).logits, fullgraph=True)

    def step(ids, cache):
        pool = cache.reservation.pool
        with (
            patch.object(pool, "layers", gpu.put(pool.layers)),
            patch.object(cache, "reservation", gpu.put(cache.reservation)),
        ):
            return _call(gpu, compiled, model, ids, cache)

    return step


def _call(gpu, function, *arguments):
    """With the arguments on the card, and the weights of a module among them."""
    given = (
        own for x in arguments for own in (x.args if isinstance(x, partial) else (x,))
    )  # a layer's forward
    module = next((x for x in given if isinstance(x, nn.Module)), nn.Module())
    weights = dict(module.named_parameters()) | dict(module.named_buffers())
    weights, arguments = gpu.put((weights, arguments))
    with _reparametrize_module(module, weights, tie_weights=True):
        return gpu.get(function(*arguments))
