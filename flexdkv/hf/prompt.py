"""Prompts whose context ends at a known token."""

from itertools import takewhile
from typing import Any

SEPARATOR = "\n\n"


def render(tokenizer: Any, context: str, question: str, answer_prefix: str = "") -> tuple[list[int], int]:
    """One user turn of context and question, tokenised once: the ids, and the boundary between the two.

    A token that straddles the boundary goes to the question.
    """
    content = context + SEPARATOR + question
    if tokenizer.chat_template:
        turn = [{"role": "user", "content": content}]
        text = tokenizer.apply_chat_template(turn, tokenize=False, add_generation_prompt=True)
        # Templates may trim the turn, so look for the context without its outer white space.
        context_end = text.index(content.strip()) + len(context.strip())
    else:
        text, context_end = f"{content}\nAnswer:", len(context)
    special = not tokenizer.chat_template
    ids, before = tokenizer([text + answer_prefix, text[:context_end]], add_special_tokens=special)[
        "input_ids"
    ]
    return ids, sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], zip(ids, before, strict=False)))
