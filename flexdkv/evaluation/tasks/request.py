"""What a task's loader is given."""

import random
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class Request:
    tokenizer: Any
    window: int  # the model's longest sequence
    length: int  # tokens of prompt and answer
    samples: int | None = None  # contexts; None is all of a data set, or the task's usual number
    seed: int = 0
    source: Path | None = None  # the file or folder that the user named

    def rng(self, *purpose: object) -> random.Random:
        """Randomness that ignores the number of samples, so that a longer run extends a shorter one."""
        return random.Random(repr(("evaluation", self.seed, self.length, *purpose)))


def require(suite: str, *modules: str) -> None:
    if missing := [module for module in modules if find_spec(module) is None]:
        raise ImportError(f"{suite} needs {', '.join(missing)}: install the extra, flexdkv[eval]")
