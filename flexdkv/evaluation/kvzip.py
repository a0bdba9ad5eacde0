"""KVzip's context-independent head scores, for a model that has none published."""

import random
from typing import Any

import torch
from torch import Tensor

from flexdkv.attention.dense import Scoring, causal_attention, soft_cap
from flexdkv.hf.prompt import render
from flexdkv.hf.routing import run_decoder
from flexdkv.hf.support import input_device
from flexdkv.learning.documents import Writer
from flexdkv.learning.text import training_texts
from flexdkv.pattern import Pattern
from flexdkv.pattern.baselines import kvzip

CHUNK = 2000  # tokens that KVzip has the model repeat at a time
_LEAST_SINK = 4  # the first tokens draw attention whatever they say
_REQUEST = "Repeat the text above word for word."
_QUERY_CHUNK = 256


def fit_kvzip(model: Any, tokenizer: Any, window: int) -> Pattern:
    """Score the heads on one chunk of prose. The chat template's opening is the sink."""
    writer = Writer(tokenizer)
    context = writer.filler(training_texts()[0], min(CHUNK, window // 2 - 32), random.Random(0))
    request, boundary = render(tokenizer, "Text", _REQUEST)
    ids = context + request[boundary:] + context[len(writer.opening) :]
    sink = max(len(writer.opening), _LEAST_SINK)
    return Pattern(**kvzip(head_scores(model, ids, range(sink, len(context))), sink=sink))


@torch.no_grad()
def head_scores(model: Any, ids: list[int], text: range) -> Tensor:
    """[layers, KV heads]: the largest attention weight that any token after `text` puts on a token of it."""
    scores = []

    def attend(module: Any, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring) -> Tensor:
        position, peaks = torch.arange(len(ids), device=q.device), []
        grouped, keys = q[0].unflatten(0, (k.shape[1], -1)), k[0, :, None].float()
        for rows in position[text.stop :].split(_QUERY_CHUNK):
            logits = soft_cap(grouped[:, :, rows].float() @ keys.mT * scoring.scale, scoring.softcap)
            distance = rows[:, None] - position
            logits.masked_fill_((distance < 0) | (distance >= (scoring.window or len(ids))), -torch.inf)
            peaks.append(logits.softmax(-1)[..., text.start : text.stop].amax((1, 2, 3)))
        scores.append(torch.stack(peaks).amax(0).cpu())
        return causal_attention(q, k, v, scoring)

    run_decoder(model, torch.tensor([ids], device=input_device(model)), attend)
    return torch.stack(scores)
