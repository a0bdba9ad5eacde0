"""`budget` and `pin`: the bytes that `nbytes` counts, the format that is chosen, and what always stays."""

import re
from dataclasses import replace

import pytest
import torch
from learning.learning_kit import TEMPLATE, learner_model, tiny_tokenizer
from pages import stored
from reference import Reference, assert_close
from tiny import left_padded, random_ids, random_pattern, tiny_model
from transformers import AutoTokenizer

import flexdkv
from flexdkv.hf.pins import OPENING, DefaultPin
from flexdkv.methods.allowance import Budget

PATTERN = random_pattern(bins=60, block=32, sink=4, recent=64)  # reaches 1,988 tokens
TOKEN_BYTES = 2 * 2 * 2 * 16 * 4


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


def patched(pattern=PATTERN, model=None, **options):
    return flexdkv.patch(model or tiny_model(), pattern, compile=False, **options)


def with_table(int4, int8=0.0):
    table = {"shares": [0.1, 0.4, 1], "evicting": [0.9, 0, 0], "rounding": {"int8": int8, "int4": int4}}
    return replace(PATTERN, info={"quality": table | {"questions": 9}})


def share(cache):
    return cache.nbytes / (cache.get_seq_length() * TOKEN_BYTES)


@pytest.mark.parametrize(
    ("given", "parsed"),
    [(0.125, 0.125), ("0.125", 0.125), ("12.5%", 0.125), (1, 1), ("2GB", 2e9), ("1.5 mib", 1.5 * 2**20)],
)
def test_spellings(given, parsed):
    assert Budget.parse(given).amount == parsed


@pytest.mark.parametrize("length", [1900, 7000])
@pytest.mark.parametrize(("budget", "kv_dtype"), [(0.08, None), (0.15, "int8"), (0.15, "fp8")])
@pytest.mark.parametrize("pattern", [PATTERN, replace(PATTERN, scores=None)], ids=["scores", "bits"])
def test_a_share_counts_everything_and_is_spent(pattern, budget, kv_dtype, length):
    cache = flexdkv.prefill(patched(pattern, budget=budget, kv_dtype=kv_dtype), random_ids(length))
    assert 0.93 * budget < share(cache) <= budget
    assert cache.origin.storage == (kv_dtype or "int4")


@pytest.mark.parametrize(
    ("pattern", "budget", "storage", "tokens"),
    [
        (PATTERN, 0.5, "int8", (1, 1)),
        (PATTERN, "1GB", "plain", (1, 1)),
        (with_table(int4=0.01), 0.1, "int4", (0.5, 0.65)),
        (with_table(int4=0.8), 0.1, "int8", (0.27, 0.36)),
        (with_table(int4=0.001), "auto", "int4", (0.35, 0.41)),
        (with_table(int4=0.8), "auto", "int8", (0.35, 0.41)),
        (with_table(int4=0.8, int8=0.5), "auto", "plain", (0.35, 0.41)),
    ],
)
def test_bits_go_before_tokens_unless_the_table_says_otherwise(pattern, budget, storage, tokens, tmp_path):
    model, ids = patched(pattern, budget=budget), random_ids(1901)
    cache = flexdkv.prefill(model, ids[:, :-1])
    assert cache.origin.storage == storage
    assert tokens[0] <= stored(cache).float().mean() <= tokens[1]
    cache.save(tmp_path / "cache")
    loaded = flexdkv.PackedCache.load(tmp_path / "cache")
    assert_close(*(model(ids[:, -1:], cache=one).logits for one in (loaded, cache)))


def test_the_best_scored_tokens_stay_and_are_read_exactly():
    ids = random_ids(1910)
    model = patched(with_table(0.8, 0.5), budget="auto", pin=0)
    cache = flexdkv.prefill(model, ids[:, :1900])
    kept = stored(cache)
    expected = PATTERN.at(float(kept.sum()) / kept.numel(), 1900)
    assert torch.equal(kept, expected.token_mask(1900))
    reference = Reference(tiny_model(), expected).logits(ids[0], [(0, 1900)])
    assert_close(model(ids[:, 1900:], cache=cache).logits[0], reference[1900:])


@pytest.mark.parametrize("first", [20, 3000])
@pytest.mark.parametrize("family", [{}, {"family": "gemma2", "sliding_window": 32}], ids=["full", "sliding"])
def test_a_size_holds_after_every_pass(first, family):
    model, cache, sizes = patched(model=tiny_model(**family), budget="260kB"), flexdkv.PackedCache(), []
    for number, length in enumerate([first, *[1] * 450, 200, 2000, *[250] * 6, 900, *[1] * 450, 30]):
        model(random_ids(length, seed=number), cache=cache)
        sizes.append(cache.nbytes)
    assert 0.65 * 260_000 < max(sizes) <= 260_000
    assert stored(cache)[..., : min(first, OPENING)].all() and stored(cache)[..., -64:].all()


@pytest.mark.parametrize("options", [{"budget": 0.1}, {"budget": "260kB"}])
def test_beams_and_a_padded_batch_answer_as_each_prompt_does_alone(options):
    model, rows = patched(**options), [random_ids(n, seed=n)[0] for n in (3000, 2500)]
    ids, mask = left_padded(rows)
    together = model.generate(ids, attention_mask=mask, max_new_tokens=4, num_beams=2)
    for row, answer in zip(rows, together, strict=True):
        assert torch.equal(model.generate(row[None], max_new_tokens=4, num_beams=2)[0, -4:], answer[-4:])


def test_a_share_holds_over_a_chat_that_began_short():
    model, cache = patched(budget=0.08), flexdkv.PackedCache()
    for number, length in enumerate([30, 2000, *[100] * 50]):
        model(random_ids(length, seed=number), cache=cache)
    assert 0.07 < share(cache) < 0.09


@pytest.mark.parametrize(("budget", "options"), [(0.001, {}), ("1kB", {}), (0.05, {"pin": 4000})])
def test_a_refusal_names_the_smallest_budget_that_works(budget, options):
    with pytest.raises(ValueError, match="too small") as refusal:
        patched(budget=budget, **options)
    smallest = re.search(r"is (\S+)$", str(refusal.value))[1]
    least = Budget.parse(smallest)
    cache = flexdkv.prefill(patched(budget=smallest, **options), random_ids(8192))
    assert (share(cache) if least.kind == "share" else cache.nbytes) <= least.amount
    with pytest.raises(ValueError, match="too small"):
        patched(budget=str(replace(least, amount=0.97 * least.amount)), **options)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        *(({"budget": x}, "budget must be") for x in (0, -1, 4096, "2", "2 GBs", True, float("nan"), [0.5])),
        ({"budget": 0.2, "keep": 0.2}, "not both"),
        ({"budget": 0.2, "kv_dtype": flexdkv.ResidualKV()}, "use keep"),
        ({"budget": 0.2, "pattern": flexdkv.StructKV()}, "budget is for Distance-KV"),
        ({"pin": 5, "pattern": "int8"}, "pin is for Distance-KV"),
        ({"pattern": "int8", "kv_dtype": "int4"}, "drop kv_dtype"),
        *(({"pin": x}, "whole number") for x in (-1, 2.5, True)),
    ],
)
def test_bad_arguments(options, cause):
    with pytest.raises(ValueError, match=cause):
        patched(**options)


@pytest.mark.parametrize("options", [{}, {"keep": 0.3}, {"budget": 0.1}])
def test_a_given_pin_outlasts_later_turns(options):
    model, ids = patched(pin=300, **options), random_ids(3000)
    cache = flexdkv.PackedCache()
    for turn in ids.split([50, 1950, *[100] * 10], 1):
        model(turn, cache=cache)
    assert stored(cache)[..., :300].all() and not stored(cache)[..., 300:400].all()
    own = stored(flexdkv.prefill(model, ids[:, :1900], pin=500))
    assert own[..., :500].all() and not own[..., 500:600].all()


def test_a_pin_that_cannot_be_kept_is_refused():
    with pytest.raises(ValueError, match="1,500 are pinned: the smallest"):
        flexdkv.prefill(patched(budget=0.1), random_ids(1900), pin=1500)
    with pytest.raises(ValueError, match="cannot pin"):
        flexdkv.prefill(patched(flexdkv.KeepAll()), random_ids(20), pin=5)


def test_each_chat_of_a_batch_keeps_its_own_system_turn(caplog):
    tokenizer = tiny_tokenizer()
    model, rows, starts = patched(model=learner_model(), budget=0.07, tokenizer=tokenizer), [], []
    for rules in (3, 40, 150):
        system = {"role": "system", "content": "Obey this rule. " * rules}
        chat = [system, {"role": "user", "content": "Some words. " * 200}]
        rows.append(torch.tensor(tokenizer.apply_chat_template(chat).input_ids))
        starts.append(len(tokenizer.apply_chat_template([system]).input_ids))
    cache = flexdkv.prefill(model, *left_padded(rows))
    for index, start in enumerate(starts):
        kept = stored(cache, index).all(0).all(0)
        assert kept[: start + OPENING].all() and not kept[start + OPENING :][:100].all()
    assert "are pinned" in caplog.text  # the last one's outweigh the budget


SYSTEM = "{% if messages[0].role == 'system' %}{% set system = messages[0].content %}{% endif %}"
TURNS = "{% for turn in messages if turn.role != 'system' %}"
TEMPLATES = {
    "own turn": "{% if tools %}<|system|>\n{{ tools }}\n{% endif %}" + TEMPLATE,
    "inside the user's": SYSTEM
    + TURNS
    + "{% if turn.role == 'user' %}[INST] {% if loop.first and system %}<<SYS>>{{ system }}<</SYS>>\n{% endif %}"
    "{{ turn.content }} [/INST]{% else %}{{ turn.content }}\n{% endif %}{% endfor %}",
    "tools in the user's": SYSTEM
    + "<|system|>{{ system }}\n"
    + TURNS
    + "<|{{ turn.role }}|>\n{% if loop.first and tools %}Call one of these functions.\n\n"
    "{% for tool in tools %}{{ tool | tojson(indent=4) }}\n\n{% endfor %}{% endif %}{{ turn.content }}\n{% endfor %}",
}
REAL = ["HuggingFaceTB/SmolLM2-135M-Instruct", "ibm-granite/granite-4.0-350m"]


@pytest.mark.parametrize("name", [*TEMPLATES, *(pytest.param(x, marks=pytest.mark.real_model) for x in REAL)])
@pytest.mark.parametrize("has_system", [False, True])
@pytest.mark.parametrize("tools", [0, 3])
def test_the_default_pin_ends_just_inside_the_first_message(name, has_system, tools):
    tokenizer = tiny_tokenizer.__wrapped__() if name in TEMPLATES else AutoTokenizer.from_pretrained(name)
    tokenizer.chat_template = TEMPLATES.get(name, tokenizer.chat_template)
    turns = [("system", "Obey. " * 90)] * has_system + [
        ("user", "Begin " * 400),
        ("assistant", "Yes"),
        ("user", "So?"),
    ]
    listed = [{"type": "function", "function": {"name": "f", "description": "Does it. " * 30}}] * tools
    chat = [{"role": role, "content": content} for role, content in turns]
    text = tokenizer.apply_chat_template(chat, tools=listed or None, tokenize=False)
    ids, before = (
        tokenizer(x, add_special_tokens=False).input_ids for x in (text, text[: text.index("Begin")])
    )
    assert DefaultPin(tokenizer)(torch.tensor(ids)) - OPENING in range(len(before) - 3, len(before) + 2)


def test_plain_text_pins_its_opening_and_a_lone_system_turn_all_of_itself():
    tokenizer = tiny_tokenizer()
    ids = torch.tensor(
        tokenizer.apply_chat_template([{"role": "system", "content": "Obey. " * 200}]).input_ids
    )
    assert DefaultPin(tokenizer)(ids) >= len(ids)
    assert DefaultPin(tokenizer)(ids[9:]) == OPENING
    assert DefaultPin(tiny_tokenizer(chat=False))(ids) == OPENING
