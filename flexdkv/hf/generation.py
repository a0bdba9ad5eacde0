"""The patched `generate`: transformers' own, given a PackedCache that knows where the prompt ends."""

from typing import Any

from torch import Tensor

from flexdkv.engine.cuda_graphs import generating
from flexdkv.engine.runner import Request
from flexdkv.hf.forward import as_packed
from flexdkv.hf.private import stock


def generate(
    model: Any, inputs: Tensor | None = None, generation_config: Any = None, *args: Any, **kwargs: Any
) -> Any:
    def option(name: str) -> Any:
        if name in kwargs:
            return kwargs[name]
        given = getattr(generation_config, name, None)
        return getattr(model.generation_config, name, None) if given is None else given

    asked_for = kwargs.get("cache_implementation", getattr(generation_config, "cache_implementation", None))
    if asked_for not in (None, "dynamic", model.generation_config.cache_implementation):
        raise ValueError(f"a patched model has its own cache, so drop cache_implementation={asked_for!r}")
    # A checkpoint's own use_cache=false is left over from training, and is not the caller's wish.
    own_config = generation_config is model.generation_config
    if kwargs.get("use_cache", own_config or getattr(generation_config, "use_cache", None)) is False:
        raise ValueError(
            "generate would run unpruned with use_cache=False: pass use_cache=True, or unpatch the model"
        )
    if option("token_healing"):
        raise ValueError(
            "token_healing moves the end of the prompt: call model.heal_tokens on the prompt first"
        )

    given = kwargs.pop("past_key_values", kwargs.pop("cache", None))
    cache = as_packed(given)
    request = Request(
        prompt_end=_prompt_end(inputs, kwargs, cache.get_seq_length()),
        copies=max(option("num_beams") or 1, option("num_return_sequences") or 1),
        chunk=option("prefill_chunk_size"),
        new_tokens=option("max_new_tokens") or 0,
        is_private=given is None and not option("return_dict_in_generate"),
        memo={},
    )
    if option("use_cache") is False:
        kwargs["use_cache"] = True
    # Our prefill chunks each layer in turn. Chunking the whole model would hold every layer's dense cache.
    kwargs |= {name: None for name in ("prefill_chunk_size", "cache_implementation") if option(name)}
    cache.request = request
    try:
        with generating():
            return stock(model, "generate")(inputs, generation_config, *args, cache=cache, **kwargs)
    finally:
        cache.request = None


def refuse_continuous_batching(model: Any, *args: Any, **kwargs: Any) -> None:
    raise ValueError(
        "continuous batching has a paged cache of its own, which flexdkv does not prune: use generate"
    )


def _prompt_end(inputs: Tensor | None, kwargs: dict[str, Any], seen: int) -> int:
    # With a cache, a mask that is longer than the ids means that only the new tokens were passed.
    given = (kwargs.get("attention_mask"), kwargs.get("inputs_embeds"), inputs, kwargs.get("input_ids"))
    prompt = next((x for x in given if x is not None), None)
    if prompt is not None and prompt.ndim < 2:
        raise ValueError(f"the prompt must have shape [batch, tokens], not {list(prompt.shape)}")
    length = 1 if prompt is None else prompt.shape[1]  # with no prompt, generate starts from BOS
    if not length:
        raise ValueError("the prompt has no tokens")
    if length <= seen:
        raise ValueError(
            f"the cache has seen {seen} tokens, but the prompt has only {length}: pass the cached tokens "
            "followed by at least one new one"
        )
    return length
