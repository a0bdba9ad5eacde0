"""Accepting a cache that was loaded, or made under an earlier `patch`."""

from dataclasses import replace
from typing import Any

import torch

from flexdkv.cache.batch import Batch
from flexdkv.cache.serialize import from_tensors, to_tensors
from flexdkv.hf.cache import PackedCache
from flexdkv.hf.context import sample_context
from flexdkv.identity import model_identity

_FINGERPRINT_TOKEN = 7


def adopt(decoder: Any, cache: PackedCache) -> None:
    """Move the cache to the model's devices, or refuse it with the reason."""
    runner, batch, made_by = decoder.flexdkv.runner, cache.batch, cache.origin
    settings = runner.settings
    assert batch is not None and made_by is not None
    settings = settings.storing(made_by.storage)
    codec, sample = settings.codec_for(made_by), sample_context(decoder, torch.arange(_FINGERPRINT_TOKEN + 1))
    own = replace(
        settings.origin,
        model=model_identity(decoder, fresh=batch.pool not in runner.adopted),
        storage=(codec.format if codec else settings.format.name),
    )
    if isinstance(made_by.model, tuple):  # all that a version 1 file knows of its model
        values = torch.stack([v[0, 0, _FINGERPRINT_TOKEN, :16].float().cpu() for _, v in sample])
        expected = replace(own, model=tuple(torch.nn.functional.normalize(values).flatten().tolist()))
    else:
        expected = own
    if expected.architecture == made_by.architecture:
        batch.pool.format.check_dtype(batch.pool.layers[0], sample[0][1].dtype)
    if reason := expected.misfit(made_by):
        raise ValueError(reason)

    if batch.pool not in runner.adopted:
        _check_archives(batch, codec)
    devices = [k.device for k, _ in sample]
    if batch.pool.device.type != "cpu" and devices != [x.keys.device for x in batch.pool.layers.values()]:
        batch = from_tensors(*to_tensors(batch, own))[0]  # its forks may be in use where they are
    runner.adopted.add(batch.pool)
    cache.batch, cache.origin = batch.to(devices), own


def _check_archives(batch: Batch, codec: Any) -> None:
    for sequence in (sequence for state in batch.with_snapshots() for sequence in state.sequences):
        for layer, archives in enumerate(sequence.archives):
            for archive in (archive for archive in archives if archive.tokens):
                like = batch.pool.layers[layer].keys
                try:  # uncompiled, where a wrong index is an error
                    decoded = codec.decode(
                        archive, layer, None, lambda function, *arguments: function(*arguments)
                    )
                except (AttributeError, LookupError, RuntimeError, TypeError, ValueError) as error:
                    raise ValueError(
                        f"the cache's archive in layer {layer} is inconsistent: {error!r}"
                    ) from None
                wanted = (archive.heads, archive.tokens, like.shape[2]), like.dtype
                if any((x.shape, x.dtype) != wanted or not x.isfinite().all() for x in decoded):
                    raise ValueError(
                        f"the cache's archive in layer {layer} is inconsistent: it decodes wrongly"
                    )
