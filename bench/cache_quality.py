"""What later eviction and 4-bit pages cost a real model, on a long text of your own.

python bench/cache_quality.py eviction BOOK.txt
python bench/cache_quality.py int4 BOOK.txt --shape granite-350m-bfloat16 --length 8192
"""

import random
from pathlib import Path
from statistics import fmean

import torch
import typer
from shapes import MAIN_SHAPE, load, pattern_of
from transformers import AutoTokenizer

import flexdkv
from flexdkv.evaluation.packing import pack_context
from flexdkv.files import read_text
from flexdkv.hf.context import record_context

SCORED = 150  # tokens that follow each passage
PLACES = [
    "barn",
    "bridge",
    "cellar",
    "chapel",
    "garden",
    "harbour",
    "kitchen",
    "library",
    "mill",
    "orchard",
    "stable",
    "tower",
]

app = typer.Typer()


def passages(model, text, length, count):
    """The tokenizer, and ids [count, 1, length + SCORED]."""
    tokenizer = AutoTokenizer.from_pretrained(model.name_or_path)
    ids = tokenizer(read_text(text), return_tensors="pt", verbose=False).input_ids[0]
    return tokenizer, ids[: count * (length + SCORED)].view(count, 1, -1)


def predictions(model, cache, ids):
    return model(ids, cache=cache.fork()).logits[0].float().log_softmax(-1)


def divergence(own, reference):
    return torch.nn.functional.kl_div(own, reference, reduction="batchmean", log_target=True).item()


def plant_facts(tokenizer, ids, rng):
    """Writes evenly spaced facts into ids [1, T]. Gives each as the ids of its question and of its answer."""
    facts, step = [], ids.shape[1] // len(PLACES)
    for number, place in enumerate(PLACES):
        parts = f"\nThe secret code of the {place} is ", str(rng.randint(1000, 9999)), ".\n"
        question, answer, end = (tokenizer(part).input_ids for part in parts)
        fact = torch.tensor(question + answer + end)
        ids[0, number * step + step // 2 :][: len(fact)] = fact
        facts.append((question, answer))
    return facts


def recalls(model, cache, question, answer):
    chosen = predictions(model, cache, torch.tensor([question + answer[:-1]])).argmax(-1)
    return chosen[-len(answer) :].tolist() == answer


@app.command()
@torch.no_grad()
def eviction(text: Path, keep: float = 0.25, count: int = 2):
    """The same tokens as a chat of short turns or as one answer, beside pruning them once."""
    model = load(MAIN_SHAPE)
    for name, passes in {"130 turns of 60": [60] * 130, "an answer of 4,000": [30] + [1] * 4000}.items():
        length, rows = sum(passes), {}
        tokenizer, texts = passages(model, text, length, count)
        for number, ids in enumerate(texts):
            ids, following = ids[:, :length], ids[:, length:]
            facts, context = plant_facts(tokenizer, ids, random.Random(number)), record_context(model, ids)
            pattern = pattern_of(model).at(keep)
            flexdkv.patch(model, pattern, keep=keep)
            caches = {"dense": pack_context(model, context, [pattern.at(1)])}
            caches |= {
                "pruned once": pack_context(model, context, [pattern]),
                "as it grew": flexdkv.PackedCache(),
            }
            for part in ids.split(passes, 1):
                model.model(part, cache=caches["as it grew"])
            sizes = {way: cache.nbytes for way, cache in caches.items()}  # before any fork adds pages
            dense = predictions(model, caches["dense"], following)
            for way, cache in caches.items():
                share = sizes[way] / cache.origin.architecture.dense_bytes(length, model.dtype.itemsize)
                found = sum(recalls(model, cache, *fact) for fact in facts)
                rows.setdefault(way, []).append(
                    (share, divergence(predictions(model, cache, following), dense), found)
                )
        for way, figures in rows.items():
            shares, kls, found = zip(*figures, strict=True)
            print(
                f"| {name} | {way} | {fmean(shares):.1%} | {fmean(kls):.3f} | {sum(found)} of {count * len(PLACES)} |"
            )


@app.command()
@torch.no_grad()
def int4(text: Path, shape: str = MAIN_SHAPE, length: int = 7168, count: int = 2):
    """Each format's bytes and KL, against the same tokens unquantised."""
    model, rows = load(shape), {}
    pattern = pattern_of(model, length)
    for ids in passages(model, text, length, count)[1]:
        context, plain = record_context(model, ids[:, :length]), None
        for kv_dtype in (None, "int8", "fp8", "int4"):
            cache = pack_context(
                flexdkv.patch(model, pattern, kv_dtype=kv_dtype, compile=False), context, [pattern]
            )
            own = cache.nbytes, predictions(model, cache, ids[:, length:])
            plain = plain or own
            rows.setdefault(kv_dtype, []).append((own[0] / plain[0], divergence(own[1], plain[1])))
    for kv_dtype, figures in list(rows.items())[1:]:
        share, kl = map(fmean, zip(*figures, strict=True))
        print(f"| {shape} | {length:,} | {kv_dtype} | {share:.1%} | {kl:.4f} |")


if __name__ == "__main__":
    app()
