"""With `keep`, memory stays bounded over long prompts, chats and answers, and `crop` still returns."""

from dataclasses import replace

import pytest
import torch
from pages import stored
from reference import Reference, assert_close, generate_logits, kept_mask
from tiny import left_padded, random_ids, random_pattern, tiny_model

import flexdkv
from flexdkv import Pattern

DENSE_TOKEN_BYTES = 2 * 2 * 2 * 16 * 4
# Each head keeps one window, which is what learned patterns mostly do.
SCORES = torch.tensor([[1.0, 3.0], [6.0, 12.0]])[..., None] / torch.arange(1, 59)
WINDOWS = Pattern(torch.ones(2, 2, 58), 32, 32, 160, scores=SCORES)  # for 2,048 tokens


@pytest.fixture
def model(device):
    with torch.no_grad():
        yield flexdkv.patch(
            tiny_model(device=device, max_position_embeddings=16384), WINDOWS, keep=0.25, compile=False
        )


def share(cache):
    return cache.nbytes / (cache.get_seq_length() * DENSE_TOKEN_BYTES)


@pytest.mark.parametrize("pattern", [WINDOWS, random_pattern(bins=250)], ids=["windows", "scattered"])
def test_the_share_holds_past_the_patterns_length(model, device, pattern):
    flexdkv.patch(model, pattern, keep=0.25, compile=False)
    cache = flexdkv.prefill(model, random_ids(5 * pattern.length, device=device))
    assert 0.24 < stored(cache).float().mean() <= 0.25
    assert share(cache) < 0.265


def test_without_keep_the_papers_rule_holds_at_any_length_and_nothing_else_goes(model, device):
    pattern, ids = random_pattern(), random_ids(1500, device=device)
    cache = flexdkv.prefill(flexdkv.patch(model, pattern, compile=False), ids[:, :1000])
    for turn in ids[:, 1000:].split(20, 1):
        model(turn, cache=cache)
    assert torch.equal(stored(cache)[1, :, :1000], kept_mask(pattern, 1, 1000))
    assert stored(cache)[..., 1000:].all()


def test_a_chat_of_short_turns_is_bounded_and_holds_each_heads_window(model, device):
    cache, shares, at_budget = flexdkv.PackedCache(), [], WINDOWS.at(0.25)
    for turn in random_ids(130 * 60, device=device).split(60, 1):
        before = stored(cache) if cache.batch else None
        model(turn, cache=cache)
        shares.append(share(cache))
        if before is not None and (length := before.shape[-1]) <= WINDOWS.length:
            left = stored(cache)[..., :length]
            if not torch.equal(left, before):
                assert torch.equal(left[1, :, 60:], kept_mask(at_budget, 1, length)[:, 60:])
    assert max(shares[60:]) < 0.35


def test_a_long_answer_is_bounded_and_reads_exactly_what_is_left(model, device):
    reference = Reference(tiny_model(device=device), WINDOWS.at(0.25))
    ids, evictions, logits = random_ids(900, device=device), [], []
    cache = flexdkv.prefill(model, ids[:, :30])
    for position in range(30, 900):
        logits.append(model(ids[:, position : position + 1], cache=cache).logits[0])
        if position % 64 == 30:
            evictions.append((position, stored(cache)[..., :position]))
    assert_close(torch.cat(logits), reference.logits(ids[0], [], evictions)[30:])
    assert torch.equal(evictions[-1][1][0, :, 30:], kept_mask(WINDOWS.at(0.25), 0, evictions[-1][0])[:, 30:])

    shares = []
    for position in range(900, 4030):
        model(ids[:, position % 900, None], cache=cache)
        shares.append(share(cache))
    assert max(shares[-500:]) < min(0.35, *shares[:1000])


def test_questions_never_evict_from_the_document_and_each_boundary_comes_back(model, device, tmp_path):
    ids = random_ids(1010, device=device)
    cache = flexdkv.prefill(model, ids[:, :1000])
    document, size = stored(cache), cache.nbytes
    _, first, _ = generate_logits(model, ids, cache=cache, max_new_tokens=700)
    assert torch.equal(stored(cache)[..., :1000], document)
    assert stored(cache)[..., 1000:1010].all() and not stored(cache)[..., 1010:].all()
    with pytest.raises(ValueError, match=r"699 or 709 to return"):
        cache.crop(-500)
    cache.crop(-cache.croppable)

    cache.save(tmp_path / "cache")
    for own in (cache, flexdkv.PackedCache.load(tmp_path / "cache")):
        own.crop(1009 - own.get_seq_length())  # into the question, which is still whole
        assert_close(model(ids[:, -1:], cache=own).logits[:, 0], first[:, 0])
        for turn in random_ids(900, seed=1, device=device).split([300] + [60] * 10, 1):
            model(turn, cache=own)
        own.crop(1000 - own.get_seq_length())
        assert torch.equal(stored(own), document)
        assert_close(generate_logits(model, ids, cache=own, max_new_tokens=3)[1], first[:, :3])
    assert cache.nbytes < 1.4 * size


def test_padded_rows_evict_as_they_would_alone(model, device):
    rows = [random_ids(n, seed=n, device=device)[0] for n in (300, 7)]
    ids, mask = left_padded(rows)
    sequences, logits, cache = generate_logits(model, ids, attention_mask=mask, max_new_tokens=400)
    for index, row in enumerate(rows):
        alone = flexdkv.prefill(model, row[None])
        for token in sequences[index, 300:-1]:
            last = model(token.view(1, 1), cache=alone).logits[0, 0]
        assert_close(last, logits[index, -1])
        assert torch.equal(stored(alone), stored(cache, index))
        assert not stored(alone)[..., len(row) :].all()


def test_a_pattern_without_scores_is_stretched_as_it_is(model, device):
    pattern = replace(WINDOWS.at(0.25), scores=None)
    flexdkv.patch(model, pattern, keep=round(pattern.keep, 3), compile=False)
    assert share(flexdkv.prefill(model, random_ids(8000, device=device))) < 0.25


def test_a_turn_that_fails_evicts_nothing_and_loses_no_boundary(model, device):
    ids = random_ids(700, device=device)
    cache = flexdkv.prefill(model, ids[:, :300])
    model.generate(ids[:, :315], cache=cache, max_new_tokens=401)
    before = stored(cache)
    with model.model.norm.register_forward_hook(lambda *_: 1 / 0), pytest.raises(ZeroDivisionError):
        model(ids[:, :5], cache=cache)
    assert torch.equal(stored(cache), before)
    retried = cache.fork()
    model(ids[:, :5], cache=retried)
    assert not torch.equal(stored(retried)[..., :715], before)
    cache.crop(-400)


def test_reserved_room_outlasts_eviction(model, device):
    cache = flexdkv.prefill(model, random_ids(30, device=device))
    cache.reserve(700)
    for turn in random_ids(500, device=device).split(50, 1):
        model(turn, cache=cache)
    assert not stored(cache).all()
    assert cache.reservation.room >= 200


def test_a_gap_does_not_cost_a_head_everything_beyond_it(model, device):
    bits = torch.ones(2, 2, 58, dtype=torch.bool)
    bits[..., 1] = False
    pattern = Pattern(bits, 32, 32, 160)
    cache = flexdkv.PackedCache()
    flexdkv.patch(model, pattern, keep=round(pattern.keep, 3), compile=False)
    for turn in random_ids(2000, device=device).split(50, 1):
        model(turn, cache=cache)
    assert 0.8 < stored(cache).float().mean() < pattern.keep
