"""Runs one probe on every sequence of a cache at once."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, kl_div

from flexdkv.evaluation.probes import Probe
from flexdkv.hf.cache import PackedCache
from flexdkv.hf.patching import settings_of
from flexdkv.hf.support import input_device


def forced_logits(model: Any, cache: PackedCache, prompt: list[int], target: list[int]) -> Tensor:
    """[sequences, len(target), vocabulary]: the predictions for `target`, each given the tokens before it."""
    ids = _batch(model, cache, (prompt + target[:-1])[cache.get_seq_length() :])
    if not settings_of(model).reads_selectively:
        return model(ids, cache=cache.fork(), logits_to_keep=len(target)).logits
    # As in `generate`: a pass of several tokens would read everything, and flatter the method.
    cache, passes = cache.fork(), ids.split([ids.shape[1] - len(target) + 1, *[1] * (len(target) - 1)], 1)
    return torch.cat([model(part, cache=cache, logits_to_keep=1).logits for part in passes], 1)


def divergences(model: Any, cache: PackedCache, probe: Probe, dense_logits: Tensor) -> list[float]:
    return [_kl(logits, dense_logits) for logits in forced_logits(model, cache, probe.prompt, probe.target)]


def worths(sequences: Tensor, probe: Probe, references: Tensor) -> list[list[float]]:
    """The target's summed loss under each sequence's logits and both `references` (dense, no context), and the KL."""

    def loss(logits: Tensor) -> float:
        return float(
            cross_entropy(logits.float(), torch.tensor(probe.target).to(logits.device), reduction="sum")
        )

    return [[loss(logits), *map(loss, references), _kl(logits, references[0])] for logits in sequences]


def bare_logits(model: Any, probe: Probe) -> Tensor:
    """The predictions for the target with no context."""
    ids = torch.tensor([probe.bare + probe.target[:-1]], device=input_device(model))
    return model(ids, use_cache=False, logits_to_keep=len(probe.target)).logits[0]


def exact_matches(model: Any, cache: PackedCache, probe: Probe, begun: list[int]) -> list[float]:
    """`begun` holds the answer's tokens that the dense pass has already chosen."""
    start, rest = probe.target[: len(begun)], probe.target[len(begun) :]
    if start != begun or not rest:
        return [float(start == begun)] * cache.batch_size
    chosen = forced_logits(model, cache, probe.prompt + begun, rest).argmax(-1).cpu()
    return (chosen == torch.tensor(rest)).all(-1).float().tolist()


def generated_texts(
    model: Any, tokenizer: Any, cache: PackedCache, probe: Probe, begun: list[int]
) -> list[str]:
    ends = model.generation_config.eos_token_id
    ends = ends if isinstance(ends, list) else [] if ends is None else [ends]
    ids = _batch(model, cache, probe.prompt + begun)
    if len(begun) < probe.limit and not set(begun) & set(ends):
        ids = model.generate(
            ids,
            attention_mask=torch.ones_like(ids),
            cache=cache.fork(),
            max_new_tokens=probe.limit - len(begun),
            do_sample=False,  # plain greedy decoding, whatever the checkpoint's own settings
            num_beams=1,
            repetition_penalty=1.0,
            pad_token_id=ends[0] if ends else 0,
        )
    answers = ids[:, len(probe.prompt) :].tolist()
    lengths = [next((i for i, token in enumerate(answer) if token in ends), None) for answer in answers]
    return [
        tokenizer.decode(answer[:length], skip_special_tokens=True)
        for answer, length in zip(answers, lengths, strict=True)
    ]


def _kl(logits: Tensor, dense_logits: Tensor) -> float:
    own, dense = (x.float().log_softmax(-1) for x in (logits, dense_logits))
    return float(kl_div(own, dense, reduction="batchmean", log_target=True))


def _batch(model: Any, cache: PackedCache, ids: list[int]) -> Tensor:
    return torch.tensor([ids], device=input_device(model)).repeat(cache.batch_size, 1)
