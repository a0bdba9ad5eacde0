"""Fits ResidualKV's codec to a model: PCA on calibration text, or the paper's trained SwiGLU encoder."""

import math
import random
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, mse_loss

from flexdkv.attention.dense import Scoring, causal_attention
from flexdkv.hf.context import record_context
from flexdkv.hf.routing import run_decoder
from flexdkv.hf.setup import rotation_of
from flexdkv.hf.support import input_device, inspect_model
from flexdkv.learning.branches import output_logits
from flexdkv.learning.text import excerpt
from flexdkv.methods.basis import channel_weights
from flexdkv.methods.residual import ResidualKV, linear_codec, neighbour_mean, residual_codes
from flexdkv.methods.rotation import split
from flexdkv.methods.seams import Strip

Weights = dict[int, dict[str, Tensor]]
Report = Callable[[float | None], None]  # after each sample, with its loss if there is one

_LEARNING_RATE = 2e-4
_WARM_UP = 0.02


def samples(tokenizer: Any, texts: Sequence[str], length: int, count: int, seed: int = 0) -> Iterator[Tensor]:
    rng = random.Random(seed)
    for number in range(count):
        yield torch.tensor([excerpt(tokenizer, texts[number % len(texts)], length, rng)])


@torch.no_grad()
def fit_pca(
    model: Any, method: ResidualKV, batches: Iterator[Tensor], report: Report = lambda _: None
) -> Weights:
    """For every layer, so that the file serves any choice of full layers."""
    method = method.for_model(inspect_model(model), rotation_of(model), pruned=False)
    moments: dict[int, Tensor] = {}
    importance: dict[int, Tensor] = {}

    def accumulate(module: Any, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring) -> Tensor:
        layer, (x, mean) = module.layer_idx, _with_references(method, k, v)
        if layer not in importance:
            queries = q[0].unflatten(0, (k.shape[1], -1)) * scoring.scale
            strip = Strip(layer, k[0], v[0], torch.arange(k.shape[2]), slice(0), queries)
            importance[layer] = channel_weights(strip, len(method.rotation.frequencies))
        weighted = (x[method.sink :] - mean) * importance[layer]
        moments[layer] = moments.get(layer, 0) + weighted.T @ weighted
        return causal_attention(q, k, v, scoring)

    for ids in batches:
        run_decoder(model, ids.to(input_device(model)), accumulate)
        report(None)
    return {
        layer: linear_codec(moment, importance[layer], method.width_for(len(moment)))
        for layer, moment in moments.items()
    }


def train_mlp(
    model: Any,
    method: ResidualKV,
    batches: Iterator[Tensor],
    steps: int,
    hidden: int,
    report: Report = lambda _: None,
) -> Weights:
    """The loss is next-token cross-entropy through the rebuilt keys and values, plus each layer's squared error."""
    architecture = inspect_model(model)
    method = method.for_model(architecture, rotation_of(model), pruned=False)
    width, generator = 2 * architecture.kv_heads * architecture.head_dim, torch.Generator().manual_seed(0)
    code = method.width_for(width)
    shapes = {
        "gate": (width, hidden),
        "up": (width, hidden),
        "down": (hidden, code),
        "decoder": (code, width),
    }

    def initial(shape: tuple[int, int]) -> Tensor:
        matrix = torch.randn(shape, generator=generator) / math.sqrt(3 * shape[0])
        return matrix.to(input_device(model)).requires_grad_()

    weights = {
        layer: {name: initial(shape) for name, shape in shapes.items()}
        for layer in range(architecture.layers)
    }
    parameters = [x for own in weights.values() for x in own.values()]
    optimiser = torch.optim.AdamW(parameters, _LEARNING_RATE, weight_decay=0)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimiser, lambda step: min((step + 1) / (_WARM_UP * steps), 1)
    )
    with torch.enable_grad():
        for ids in batches:
            loss = _loss(model, method, weights, ids.to(input_device(model)))
            optimiser.zero_grad()
            loss.backward(inputs=parameters)  # the model's own weights get no gradient
            optimiser.step()
            schedule.step()
            report(loss.item())
    return {layer: {name: x.detach() for name, x in own.items()} for layer, own in weights.items()}


def _loss(model: Any, method: ResidualKV, weights: Weights, ids: Tensor) -> Tensor:
    clean, positions, errors = record_context(model, ids), torch.arange(ids.shape[1]), []

    def rebuilt(module: Any, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring) -> Tensor:
        layer, (x, mean) = module.layer_idx, _with_references(method, k, v)
        own = weights[layer]
        x = torch.cat([x[: method.sink], residual_codes(x[method.sink :], mean, own) @ own["decoder"] + mean])
        errors.append(mse_loss(x, method.rotation.joined(clean[layer][0][0], clean[layer][1][0], positions)))
        if layer in (method.full_layers or ()):  # trained by its squared error alone, since it is read whole
            return causal_attention(q, k, v, scoring)
        k, v = split(x, method.rotation.table(len(x), x.device)[: len(x)], k.shape[1], k.dtype)
        return causal_attention(q, k[None], v[None], scoring)

    logits = output_logits(model, run_decoder(model, ids, rebuilt))
    return cross_entropy(logits[0, :-1], ids[0, 1:]) + torch.stack(errors).sum()


def _with_references(method: ResidualKV, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    """A sequence's joined tokens, and for those after the sinks, the mean of their nearest references."""
    x = method.rotation.joined(k[0], v[0], torch.arange(k.shape[2]))
    _, references, neighbours = method.search(x.detach(), slice(method.sink, len(x)), 0, None)
    return x, neighbour_mean(references, neighbours)
