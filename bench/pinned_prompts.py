"""Twenty model-written cases whose question, instructions or tools come before a long story.

python bench/pinned_prompts.py MODEL STORIES.jsonl FOLDER   # run it again to resume
"""

import json
import random
import sys
from functools import partial
from pathlib import Path

from transformers import AutoModelForCausalLM, AutoTokenizer

from flexdkv.evaluation import Protocol
from flexdkv.evaluation.journal import Journal
from flexdkv.evaluation.methods import Bench, variants_of
from flexdkv.evaluation.metrics import share_found
from flexdkv.evaluation.probes import Probe
from flexdkv.evaluation.runner import Runner

STORY_TOKENS = 1100
THINGS = ["gate", "cellar", "barn", "tower", "chest", "mill", "boat", "attic"]


def tool(thing):
    code = {"type": "object", "properties": {"code": {"type": "integer"}}, "required": ["code"]}
    return {
        "type": "function",
        "function": {"name": f"open_{thing}", "description": f"Opens the {thing}.", "parameters": code},
    }


def case(number, story, tokenizer):
    """Its kind, and a probe whose boundary is the story's end."""
    rng = random.Random(number)
    codes = {thing: str(rng.randrange(1000, 10000)) for thing in rng.sample(THINGS, 3)}
    thing, code = rng.choice(list(codes.items()))
    facts = [f"The code of the {name} is {value}." for name, value in codes.items()]
    system, tools, wanted, limit = [], None, [code], 14
    if number % 3 == 0:
        kind, sentences = "question", story.split(". ")
        for fact in facts:
            sentences.insert(rng.randrange(len(sentences)), fact[:-1])
        story = ". ".join(sentences)
        text = (
            f"Read the story below, and then tell me only this: what is the code of the {thing}?\n\n{story}"
        )
    elif number % 3 == 1:
        kind, rules = "instructions", "You look after an old farm. Be brief, and give a code when asked. "
        system = [{"role": "system", "content": rules + " ".join(facts)}]
        text = f"{story}\n\nWhat is the code of the {thing}?"
    else:
        kind, tools, limit = "tools", list(map(tool, codes)), 26
        text = f"{story}\n\nNow use a tool to open the {thing} with code {code}."
        wanted = ["<tool_call>", f'"name": "open_{thing}"', code]
    chat = [*system, {"role": "user", "content": text}]
    prompt = tokenizer.apply_chat_template(chat, tools=tools, add_generation_prompt=True, tokenize=False)
    context = prompt[: prompt.index(story) + len(story)]
    ids, before = tokenizer([prompt, context], add_special_tokens=False).input_ids
    return kind, Probe("generate", ids, len(before) - 1, limit=limit, metric=partial(share_found, wanted))


def main(name, stories, folder):
    model, tokenizer = AutoModelForCausalLM.from_pretrained(name), AutoTokenizer.from_pretrained(name)
    texts = (" ".join(json.loads(line)["sections"]) for line in Path(stories).read_text().splitlines())
    long = (ids for text in texts if len(ids := tokenizer(text).input_ids) >= STORY_TOKENS)
    Path(folder).mkdir(exist_ok=True)
    bench = Bench(model, tokenizer, None, 2048, Path(folder), lambda *_: None)
    variants = variants_of([], [], bench, [0.125])
    runner = Runner(bench, variants, Journal(Path(folder)), Protocol(compile=False))
    print("kind", *(variant.name for variant in variants), sep=" | ")
    for number, ids in zip(range(20), long, strict=False):
        kind, probe = case(number, tokenizer.decode(ids[:STORY_TOKENS]).strip(), tokenizer)
        cells = (
            f"{probe.metric(x.value) == 1:d} at {x.kept:.3f} {x.value!r}" for x in runner.run([probe])[0]
        )
        print(kind, *cells, sep=" | ", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
