"""Questions about one document, which is read once."""

from typing import Any

import torch

from flexdkv.hf.cache import PackedCache
from flexdkv.hf.patching import prefill
from flexdkv.hf.prompt import SEPARATOR, as_text, chat_text, encode, render, shared_length
from flexdkv.hf.support import input_device


class Conversation:
    """Each question is independent of the others, unless it is asked with `remember`."""

    def __init__(self, tokenizer: Any, document: str, window: int) -> None:
        self.tokenizer, self.document, self.window = tokenizer, document.strip(), window
        ids, boundary = render(tokenizer, self.document, "?")
        self.context = ids[:boundary]
        self.read: PackedCache | None = None  # the pruned context; without it, each question reads it again
        self._turns: list[str] = []
        self._history: tuple[PackedCache, list[int]] | None = None  # a cache, and the tokens in it

    def read_with(self, model: Any) -> PackedCache:
        self.read = prefill(model, torch.tensor([self.context]))
        return self.read

    def prompt(self, question: str) -> list[int]:
        ids = encode(self.tokenizer, chat_text(self.tokenizer, [*self._turns, self._turn(question)]))
        if len(ids) >= self.window:
            raise ValueError(
                f"the document and questions take {len(ids):,} tokens, but the model's window is {self.window:,}"
            )
        return ids

    def ask(
        self, model: Any, question: str, limit: int, streamer: Any = None, *, remember: bool = False
    ) -> PackedCache:
        """Answer greedily into `streamer`, and return the cache that holds the answer."""
        ids = self.prompt(question)
        prompt = torch.tensor([ids], device=input_device(model))
        output = model.generate(
            prompt,
            attention_mask=torch.ones_like(prompt),
            cache=self._cache_for(ids),
            max_new_tokens=min(limit, self.window - len(ids)),
            do_sample=False,
            streamer=streamer,
            return_dict_in_generate=True,
        )
        if remember:
            sequence = output.sequences[0].tolist()
            self._turns += [
                self._turn(question),
                self.tokenizer.decode(sequence[len(ids) :], skip_special_tokens=True),
            ]
            self._history = output.cache, sequence[:-1]
        return output.cache

    def _turn(self, question: str) -> str:
        question = question.strip()
        return as_text(self.tokenizer, question if self._turns else self.document + SEPARATOR + question)

    def _cache_for(self, ids: list[int]) -> PackedCache | None:
        """The longest cached prefix. A template may write an earlier answer otherwise than it was generated."""
        if self._history is not None:
            cache, held = self._history
            surplus = len(held) - shared_length(held, ids[:-1])
            if surplus <= cache.croppable:
                cache.crop(-surplus)
                return cache
        continues = self.read is not None and ids[: len(self.context)] == self.context
        return self.read.fork() if self.read is not None and continues else None
