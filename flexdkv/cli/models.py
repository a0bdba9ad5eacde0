"""Loading the model that a command names."""

import functools
import os
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


class Dtype(StrEnum):
    auto = "auto"
    float32 = "float32"
    bfloat16 = "bfloat16"
    float16 = "float16"


DtypeOption = Annotated[Dtype, typer.Option(help="Weight precision; auto is the checkpoint's own.")]
DeviceOption = Annotated[
    str | None, typer.Option(help="Such as cpu or cuda:1. Default: a GPU if there is one.")
]


def check_model_name(name: str) -> None:
    """Refuse a wrong folder before torch loads. transformers would blame the Hub name or the tokenizer."""
    folder = Path(name)
    if (folder.exists() or name.startswith((".", "/", "~"))) and not any(folder.glob("*config.json")):
        raise FileNotFoundError(f"{name} is not a model's folder: no config.json is there")


def load_model(name: str, dtype: Dtype = Dtype.auto, device: str | None = None) -> tuple[Any, Any]:
    """The model and its tokenizer. Under torchrun, each process takes its own GPU."""
    import torch
    from transformers import AutoModelForCausalLM

    if device is None:
        device = f"cuda:{os.environ.get('LOCAL_RANK', 0)}" if torch.cuda.is_available() else "cpu"
    try:
        torch.empty(0, device=device)
    except (RuntimeError, AssertionError) as error:
        raise ValueError(f"cannot use the device {device!r}: {str(error).splitlines()[0]}") from None
    tokenizer = load_tokenizer(name)
    try:
        model: Any = AutoModelForCausalLM.from_pretrained(name, dtype=dtype.value, trust_remote_code=False)
    except ValueError as error:  # its later lines may list every model that transformers knows
        raise ValueError(f"cannot load {name} as a language model: {str(error).splitlines()[0]}") from None
    return model.to(device), tokenizer


@functools.cache
def load_tokenizer(name: str) -> Any:
    from transformers import AutoTokenizer
    from transformers.utils import logging

    logging.set_tqdm_hook(_only_downloads)
    return AutoTokenizer.from_pretrained(name, trust_remote_code=False)


def _only_downloads(factory: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Silences transformers' own bars, which would draw over ours. The Hub's download bars stay."""
    return factory(*args, **kwargs | {"disable": True})
