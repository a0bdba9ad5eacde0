"""`flexdkv ask`."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from flexdkv.cli.console import console, progress_bar, say, working
from flexdkv.cli.models import (
    DEFAULT_MODEL,
    DeviceOption,
    Dtype,
    DtypeOption,
    check_model_name,
    load_model,
    load_tokenizer,
)

_MOST_BYTES_PER_TOKEN = 100  # a file past this many for each token of the window is refused unread
# Tokens. Within both, even loading compiled kernels takes longer than they save.
_TINY_TEXT, _TINY_ANSWERS = 1024, 200


def ask(
    file: Annotated[Path, Argument(help="A UTF-8 text file.")],
    questions: Annotated[
        list[str] | None, Argument(help="Each is answered on its own. Give none to chat.")
    ] = None,
    model: Annotated[str, Option(help="A Hub name or a folder.")] = DEFAULT_MODEL,
    method: Annotated[
        str, Option(help="Or struct-kv, residual-kv, freq-depth-kv, distance-kv-int8, ...")
    ] = "distance-kv",
    pattern: Annotated[
        str | None, Option(help="A pattern's file or Hub name. Default: shipped, learned or calibrated.")
    ] = None,
    budget: Annotated[
        str | None,
        Option(help="A share of the dense cache's bytes such as 0.125, a size such as 2GB, or auto."),
    ] = None,
    pin: Annotated[int | None, Option(min=0, help="How many first tokens are never evicted.")] = None,
    keep: Annotated[
        float | None, Option(help="The share of the cache that stays. Default: the method's.")
    ] = None,
    codec: Annotated[Path | None, Option(help="A file from fit-codec, for residual-kv.")] = None,
    cache: Annotated[
        Path | None, Option(help="Keep the document's cache in this file for the next run.")
    ] = None,
    max_new_tokens: Annotated[int, Option(min=1)] = 200,
    compile: Annotated[
        bool | None,
        Option(help="Generate kernels, which needs a C++ compiler. Default: unless the job is tiny."),
    ] = None,
    dtype: DtypeOption = Dtype.auto,
    device: DeviceOption = None,
) -> None:
    """Read a document once, prune its cache, and answer questions about it."""
    if not file.is_file():
        raise FileNotFoundError(f"no file at {file}")
    if any(not question.strip() for question in questions or ()):
        raise ValueError("a question is empty")
    check_model_name(model)
    with working(f"Loading {model}"):
        from flexdkv import patch
        from flexdkv.files import check_writable
        from flexdkv.hf.patching import settings_of
        from flexdkv.hf.routing import find_decoder
        from flexdkv.methods.allowance import Budget

        if cache is not None:
            check_writable(cache, "cache", overwrite=True)
        if budget is not None:
            Budget.parse(budget)  # refuses a malformed one before the weights load
        arguments = _patch_arguments(method, pattern, codec)
        arguments.update(budget=budget, keep=keep, pin=pin)
        conversation = _open(file, model)
        for question in questions or ():
            conversation.prompt(question)  # refuses one that does not fit
        if compile is None:
            answers = len(questions or ()) * max_new_tokens  # none for a chat, which may go on for long
            compile = not (len(conversation.context) <= _TINY_TEXT and 0 < answers <= _TINY_ANSWERS)
        weights, tokenizer = load_model(model, dtype, device)
        loaded = patch(weights, **arguments, tokenizer=tokenizer, compile=compile)

    decoder = find_decoder(loaded)
    settings, reading = settings_of(loaded), f"Reading {len(conversation.context):,} tokens"
    if not settings.selector.needs_question:
        _plan(settings.selector, conversation.context)
        with _layer_progress(decoder, reading):
            _read(
                conversation, loaded, cache, (settings.selector.identity(), settings.codec, settings.format)
            )
        _report_size(conversation.read, loaded)
        if compile:
            with working("Compiling (slow only the first time)"):
                conversation.ask(loaded, "?", 2)
    elif cache is not None:
        raise ValueError(f"{method} chooses tokens by the question, so there is no document cache to keep")

    from flexdkv.cli.streaming import TimedStreamer

    for question in questions or _typed_questions():
        streamer = TimedStreamer(conversation.tokenizer)
        with streamer.until_first_token(working(reading) if conversation.read is None else nullcontext()):
            answered = conversation.ask(loaded, question, max_new_tokens, streamer, remember=not questions)
        if conversation.read is None:
            _report_size(answered, loaded)
        say(streamer.summary())


def _patch_arguments(method: str, pattern: str | None, codec: Path | None) -> dict[str, Any]:
    from flexdkv.methods.named import NAMED

    if method not in NAMED:
        raise ValueError(f"no method is called {method}; there are {', '.join(NAMED)}")
    arguments = dict(NAMED[method])
    if pattern is not None:
        if arguments["pattern"] is not None:
            raise ValueError(f"{method} takes no --pattern")
        arguments["pattern"] = pattern
    if codec is not None:
        if not hasattr(arguments["pattern"], "codec"):
            raise ValueError(f"{method} takes no --codec")
        arguments["pattern"] = replace(arguments["pattern"], codec=codec)
    return arguments


def _open(file: Path, model: str) -> Any:
    """The conversation, checked against the model's window before any weights load."""
    from transformers import AutoConfig

    from flexdkv.files import read_text
    from flexdkv.hf.conversation import Conversation
    from flexdkv.hf.support import window_of

    tokenizer = load_tokenizer(model)
    window = window_of(AutoConfig.from_pretrained(model, trust_remote_code=False))
    if (size := file.stat().st_size) > _MOST_BYTES_PER_TOKEN * window:
        raise ValueError(f"{file} has {size:,} bytes, far more than the model's window of {window:,} tokens")
    conversation = Conversation(tokenizer, read_text(file), window)
    if len(conversation.context) >= window:
        raise ValueError(
            f"{file} has {len(conversation.context):,} tokens, but the model's window is {window:,}"
        )
    return conversation


def _plan(selector: Any, context: list[int]) -> None:
    """Calibrate now if need be, before the reading's own progress bar, and say what was chosen."""
    import torch

    from flexdkv.methods.budget import Budgeted
    from flexdkv.methods.seams import Prompt

    if isinstance(selector, Budgeted):
        selector.plan([Prompt(len(context), torch.tensor(context))], lambda visit, layers: None)
        for line in selector.said.values():  # the commands show no logs
            say(line)


def _read(conversation: Any, model: Any, path: Path | None, settings: object) -> None:
    """Prefill, unless `path` holds this very document as this very model would store it."""
    if path is None:
        conversation.read_with(model)
        return
    from flexdkv import PackedCache
    from flexdkv.identity import digest, model_identity

    key = digest(conversation.context, settings, model_identity(model.get_decoder()))
    if path.exists() and path.stat().st_size:
        saved = PackedCache.load(path)
        if "document" not in saved.info:
            raise ValueError(f"{path} was not written by flexdkv ask: choose another --cache")
        if saved.info["document"] == key:
            conversation.read = saved
            say(f"Read the cache from {path}")
            return
        say(f"{path} holds another document, model or setting; replacing it")
    conversation.read_with(model).info["document"] = key
    conversation.read.save(path)


def _report_size(cache: Any, model: Any) -> None:
    tokens = cache.get_seq_length()
    dense = cache.origin.architecture.dense_bytes(tokens, model.dtype.itemsize)
    sizes = f"dense cache {dense / 1e6:.1f} MB, packed {cache.nbytes / 1e6:.1f} MB"
    why = " in whole pages: pruning pays on longer texts" if cache.nbytes > dense else ""
    say(f"{tokens:,} tokens: {sizes} ({cache.nbytes / dense:.0%}){why}")


@contextmanager
def _layer_progress(decoder: Any, description: str) -> Iterator[None]:
    with progress_bar() as bar, ExitStack() as hooks:
        if not console.is_terminal:
            say(description)
        task = bar.add_task(description, total=len(decoder.layers))
        for layer in decoder.layers:
            hooks.enter_context(layer.register_forward_hook(lambda *_: bar.advance(task)))
        yield


def _typed_questions() -> Iterator[str]:
    say("Ask away; end with Ctrl-D.")
    while True:
        if sys.stdin.isatty():
            console.print("> ", end="")
        if not (line := sys.stdin.readline()):
            return
        if line.strip():
            yield line
