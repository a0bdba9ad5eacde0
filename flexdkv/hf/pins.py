"""How many of a prompt's first tokens are never evicted."""

import json
import re
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from torch import Tensor

from flexdkv.hf.prompt import shared_length

OPENING = 128  # tokens of the first message, where people put their instructions or their question
_CUE = 40  # characters that identify the text before the tools
_SYSTEM, _USER, _REPLY, _NEXT, _TOOL = "Zsystem", "Zuser", "Zreply", "Znext", "ztool"
_TOOLS = [
    {
        "type": "function",
        "function": {"name": _TOOL, "description": "Z", "parameters": {"type": "object", "properties": {}}},
    }
]


class Markers(NamedTuple):
    """What a chat template writes. An empty one is unknown, or is not written."""

    system: str = ""  # before a system message
    system_end: str = ""  # after it, if that is inside the user's turn
    user: str = ""  # before a user's message
    tools: str = ""  # before the JSON of the tools


@dataclass(frozen=True)
class DefaultPin:
    """A chat's system turn, its tools and the opening of its first message; of other text, the opening."""

    tokenizer: Any

    def __call__(self, ids: Tensor | None) -> int:
        if ids is None or not any(self.markers):
            return OPENING
        text = self.tokenizer.decode(ids.tolist(), clean_up_tokenization_spaces=False)
        return len(self._encode(text[: _first_message(text, self.markers)])) + OPENING

    @cached_property
    def markers(self) -> Markers:
        """Found by giving the template some chats, so no template needs to be known."""
        alone = self._render(user=_USER).partition(_USER)[0]
        second = (
            self._render(user=_USER, assistant=_REPLY, then=_NEXT).partition(_REPLY)[2].partition(_NEXT)[0]
        )
        if not alone or not second:
            return Markers()
        one, other = (self._encode(text)[::-1] for text in (alone, second))
        shared = one[: shared_length(one, other)]
        user = self.tokenizer.decode(shared[::-1], clean_up_tokenization_spaces=False).strip()

        before, found, after = self._render(system=_SYSTEM, user=_USER).partition(_SYSTEM)
        is_own_turn = found and before != alone and len(self._encode(before)) > 1
        between = after.partition(_USER)[0].strip()
        tools, found, _ = self._render(_TOOLS, user=_USER).partition(_TOOL)
        opening = re.search(r'[\s\[]*(\{\s*"type": "function",\s*"function": )?\{\s*"name": "$', tools)
        lead = tools[: opening.start()] if found and opening else ""
        cue = lead[shared_length(lead, alone) :].rpartition(_USER)[2][-_CUE:]
        return Markers(
            before.strip()[:_CUE] if is_own_turn else "",
            "" if user in between else between,
            user,
            cue if len(cue) >= _CUE // 4 else "",
        )

    def _render(self, tools: Any = None, **turns: str) -> str:
        messages = [{"role": "user" if role == "then" else role, "content": x} for role, x in turns.items()]
        try:
            return self.tokenizer.apply_chat_template(messages, tools=tools, tokenize=False)
        except Exception:  # there may be no template, and one may raise anything to refuse a role or tools
            return ""

    def _encode(self, text: str) -> list[int]:
        return self.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]


def check_pin(pin: object) -> None:
    if pin is not None and (type(pin) is not int or not 0 <= pin < 2**31):
        raise ValueError(f"pin is a number of tokens, a whole number from 0 up, not {pin!r:.40}")


def _first_message(text: str, markers: Markers) -> int:
    """Where the user's own words begin: 0 if the text is no chat, and its end if they have not begun."""

    def after(marker: str) -> int:
        return text.find(marker) + len(marker) if marker and marker in text else 0

    if end := after(markers.tools):
        with suppress(ValueError, RecursionError):
            while found := re.compile(r"[\s,]*(?=[\[{])").match(text, end):
                end = json.JSONDecoder().raw_decode(text, found.end())[1]
    start = max(end, after(markers.user), after(markers.system_end))
    return len(text) if not after(markers.user) and 0 < after(markers.system) <= 2 * _CUE else start
