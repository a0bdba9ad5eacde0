"""Times llama.cpp's decoding with its whole cache, at each of its settings. It has its own environment."""

import argparse
import ctypes
import json
import logging
import struct
import sys
import time
from contextlib import contextmanager
from fnmatch import fnmatch
from itertools import product

import gguf
import llama_cpp as llama
import numpy as np
from to_gguf import converted

PIECE = 128  # tokens that are really prefilled
WARM_UP = 2  # steps
CACHES = ("f16", "bf16", "q8_0", "q4_0")


@contextmanager
def loaded(path, tokens, batch, threads, cache, attention, layout):
    """A context with room for `tokens` in each sequence."""
    model = llama.llama_model_load_from_file(bytes(path), llama.llama_model_default_params())
    params = llama.llama_context_default_params()
    params.n_ctx, params.n_seq_max, params.kv_unified = tokens * batch, batch, layout == "unified"
    params.n_threads = params.n_threads_batch = threads
    params.flash_attn_type = int(attention == "flash")
    params.type_k = params.type_v = gguf.GGMLQuantizationType[cache.upper()]
    if attention != "flash" and cache.startswith("q"):  # only flash attention reads quantised values
        params.type_v = gguf.GGMLQuantizationType.F16
    if not model or not (context := llama.llama_init_from_model(model, params)):
        raise SystemExit(f"llama.cpp could not load {path}")
    yield context
    llama.llama_free(context)
    llama.llama_model_free(model)


def forward(context, ids, start):
    """Appends `ids[s]` to each sequence s. Returns a view of their last tokens' logits."""
    count = sum(map(len, ids))
    batch = llama.llama_batch_init(count, 0, 1)
    batch.n_tokens = count
    for i, (s, t) in enumerate(product(range(len(ids)), range(len(ids[0])))):
        batch.token[i], batch.pos[i], batch.logits[i] = ids[s][t], start + t, t == len(ids[s]) - 1
        batch.n_seq_id[i], batch.seq_id[i][0] = 1, s
    if status := llama.llama_decode(context, batch):
        raise SystemExit(f"llama_decode returned {status}")
    llama.llama_batch_free(batch)
    vocabulary = llama.llama_vocab_n_tokens(llama.llama_model_get_vocab(llama.llama_get_model(context)))
    return np.ctypeslib.as_array(llama.llama_get_logits(context), (len(ids), vocabulary))


def tiled(state, tokens):
    """The saved state of PIECE tokens, repeated to `tokens`. Follows `llama_kv_cache::state_write`."""
    parts, at = [], 0

    def copy(form):
        nonlocal at
        parts.append(state[at : (at := at + struct.calcsize(form))])
        return struct.unpack(form, parts[-1])

    def repeat(rows, size):
        nonlocal at
        cells = np.frombuffer(state, f"V{size}", rows * PIECE, at).reshape(rows, PIECE)
        parts.append(cells[:, np.arange(tokens) % PIECE].tobytes())
        at += cells.nbytes

    copy("<3I")  # magic number, sequence, streams
    parts += [struct.pack("<I", tokens), *(struct.pack("<3i", position, 1, 0) for position in range(tokens))]
    at += 4 + 12 * PIECE
    transposed, layers, *_ = copy("<4I")
    for _ in range(layers if transposed else 2 * layers):
        repeat(1, copy("<iQ")[1])
    for _ in range(layers if transposed else 0):
        _, size, channels = copy("<i2I")
        repeat(channels, size)
    return b"".join([*parts, state[at:]])


def fill(context, ids, really):
    """Gives each sequence as many tokens as `ids` has, in cells of its own. A long prefill takes minutes."""
    batch, tokens = ids.shape
    if really or tokens <= PIECE:
        for start in range(0, tokens, step := max(1, 512 // batch)):
            forward(context, ids[:, start : start + step].tolist(), start)
        return
    forward(context, ids[:1, :PIECE].tolist(), 0)
    saved = (ctypes.c_uint8 * llama.llama_state_seq_get_size(context, 0))()
    llama.llama_state_seq_get_data(context, saved, len(saved), 0)
    state = tiled(bytes(saved), tokens)
    pointer = ctypes.cast(state, ctypes.POINTER(ctypes.c_uint8))
    for sequence in range(batch):
        if llama.llama_state_seq_set_data(context, pointer, len(state), sequence) != len(state):
            raise SystemExit("this llama.cpp saves its state in another format")


def ms_per_step(args, weights, *setting):
    ids, end = (
        np.random.default_rng(0).integers(100, 30_000, (args.batch, args.tokens)),
        args.tokens + WARM_UP,
    )
    path = converted(args.model, weights, args.folder)
    with loaded(path, end + args.new_tokens, args.batch, args.threads, *setting) as context:
        fill(context, ids, args.prefill)
        ids, times = ids[:, :1], []
        for position in range(args.tokens, end + args.new_tokens):
            logits = forward(context, ids.tolist(), position)
            ids = logits.argmax(1, keepdims=True)
            times.append(time.perf_counter())
        assert np.isfinite(logits).all()
    return 1000 * (times[-1] - times[WARM_UP - 1]) / args.new_tokens


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--tokens", type=int, required=True, help="in each sequence's cache")
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--new-tokens", type=int, default=32)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--weights", type=int, choices=(16, 8), default=16)
    parser.add_argument(
        "--settings", nargs="+", default=["*"], help="weights/cache/attention/layout; * is any"
    )
    parser.add_argument("--prefill", action="store_true", help="compute the cache rather than tile it")
    parser.add_argument("--folder", default=".benchmarks", help="for the converted models")
    args = parser.parse_args()
    weights = ("f16", "bf16") if args.weights == 16 else ("q8_0",)
    layouts = ("separate", "unified") if args.batch > 1 else ("separate",)
    names = ["/".join(setting) for setting in product(weights, CACHES, ("plain", "flash"), layouts)]
    if not (chosen := [name for name in names if any(fnmatch(name, wanted) for wanted in args.settings)]):
        parser.error(f"the settings are {', '.join(names)}")
    logging.getLogger("llama-cpp-python").setLevel(logging.ERROR)
    llama.llama_backend_init()
    figures = {}
    for name in chosen:
        figures[name] = ms_per_step(args, *name.split("/"))
        print(f"{name}: {figures[name]:.1f} ms", file=sys.stderr)
    best = min(figures, key=figures.get)
    fastest = {
        "ms_per_token": figures[best],
        "tokens_per_s": 1000 * args.batch / figures[best],
        "setting": best,
    }
    print(json.dumps(fastest | {"ms_by_setting": figures, "version": llama.__version__}))


if __name__ == "__main__":
    main()
