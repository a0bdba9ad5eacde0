"""Prompts whose context ends at a known token."""

import re
from collections.abc import Sequence
from itertools import takewhile
from typing import Any

SEPARATOR = "\n\n"


def render(tokenizer: Any, context: str, question: str, answer_prefix: str = "") -> tuple[list[int], int]:
    """One user turn of context and question, tokenised once: the ids, and the boundary between the two.

    A token that straddles the boundary goes to the question.
    """
    context = as_text(tokenizer, context)
    content = context + SEPARATOR + as_text(tokenizer, question)
    text = chat_text(tokenizer, [content])
    # Templates may trim the turn, so look for the context without its outer white space.
    context_end = text.index(content.strip()) + len(context.strip())
    ids, before = (encode(tokenizer, part) for part in (text + answer_prefix, text[:context_end]))
    return ids, shared_length(ids, before)


def chat_text(tokenizer: Any, turns: Sequence[str]) -> str:
    """The user's and the model's turns in alternation, up to where the model's next one starts."""
    if not tokenizer.chat_template:
        return "".join(turn + (SEPARATOR if number % 2 else "\nAnswer:") for number, turn in enumerate(turns))
    messages = [
        {"role": ("user", "assistant")[number % 2], "content": turn} for number, turn in enumerate(turns)
    ]
    return tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)


def encode(tokenizer: Any, text: str) -> list[int]:
    """For `chat_text`: a template writes its own special tokens."""
    return tokenizer(text, add_special_tokens=not tokenizer.chat_template, verbose=False)["input_ids"]


def as_text(tokenizer: Any, text: str) -> str:
    """`text` with a zero-width space inside anything that spells a control token, such as an end of turn."""
    controls = [
        re.escape(token.content) for token in tokenizer.added_tokens_decoder.values() if token.special
    ]
    return (
        re.sub("|".join(controls), lambda match: f"{match[0][0]}\u200b{match[0][1:]}", text)
        if controls
        else text
    )


def shared_length(one: Sequence[object], other: Sequence[object]) -> int:
    return sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], zip(one, other, strict=False)))
