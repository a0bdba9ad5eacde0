"""Every mode of `generate`, against the masked dense reference."""

import copy
import threading

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from reference import Reference, assert_close, assert_generates, generate_logits
from tiny import left_padded, patterns, random_ids, random_pattern, tiny_model
from transformers import DynamicCache, GenerationConfig, StoppingCriteria
from transformers.generation import BaseStreamer

import flexdkv


@pytest.fixture
def ids(device):
    return random_ids(300, device=device)


@given(
    data=st.data(),
    layers=st.integers(1, 3),
    heads=st.integers(1, 3),
    group=st.sampled_from([1, 2, 3, 4, 7]),
    context=st.sampled_from([1, 127, 128, 129, 300]),
    question=st.sampled_from([1, 2, 127, 129]),
)
def test_any_shape_and_pattern_matches_the_reference(device, data, layers, heads, group, context, question):
    pattern = data.draw(patterns(layers, heads))
    shape = {
        "num_attention_heads": heads * group,
        "num_key_value_heads": heads,
        "hidden_size": 8 * heads * group,
    }
    model = tiny_model(device=device, num_hidden_layers=layers, **shape)
    reference, ids = Reference(model, pattern), random_ids(context + question, device=device)
    cache = flexdkv.prefill(flexdkv.patch(model, pattern, compile=False), ids[:, :context])
    turns = [(0, context), (context, context + question)]
    assert_generates(model, reference, ids, turns, cache=cache)


@pytest.mark.parametrize(("keep", "length"), [(1.0, 300), (0.0, 20), (0.0, 1)])
def test_nothing_pruned_equals_the_unpatched_model(compiled, device, keep, length):
    model, ids = tiny_model(device=device), random_ids(length, device=device)
    expected = generate_logits(model, ids, max_new_tokens=8)[1]
    flexdkv.patch(model, random_pattern(keep=keep), compile=compiled)
    assert_close(generate_logits(model, ids, max_new_tokens=8)[1], expected)


def test_pruning_changes_all_but_the_first_token(pair, ids):
    model, reference = pair
    sequences, logits, _ = generate_logits(model, ids, max_new_tokens=3)
    dense = reference.logits(sequences[0], [])[299:-1]
    assert_close(logits[0, 0], dense[0])
    assert (logits[0, 1] - dense[1]).abs().max() > 0.1


def test_an_answer_of_thousands_of_tokens_outgrows_the_pool(make_pair, ids):
    model, reference = make_pair(compile=True)
    assert_generates(model, reference, ids, [(0, 300)], 3)
    _, cache = assert_generates(model, reference, ids, [(0, 300)], 2100, do_sample=True)
    assert cache.nbytes > 2100 * 2 * 2 * 2 * 16 * 4


@pytest.mark.parametrize("grad", [torch.no_grad, torch.enable_grad, torch.inference_mode])
def test_a_hand_written_loop_agrees(pair, ids, grad):
    model, reference = pair
    with grad():
        output = model(ids[:, :290])
        logits = [
            output.logits[0],
            *(model(token[None], cache=output.cache).logits[0] for token in ids[:, 290:299].T),
        ]
    with torch.no_grad():
        logits.append(model(ids[:, 299:], cache=output.cache).logits[0])
    assert_close(torch.cat(logits), reference.logits(ids[0], [(0, 290)]))


def test_padded_rows_match_their_runs_alone_over_two_turns(pair, device):
    model, reference = pair
    first = [random_ids(n, seed=n, device=device)[0] for n in (300, 1, 131)]
    second = [random_ids(n, seed=n, device=device)[0] for n in (2, 150, 40)]
    (context, context_mask), (turn, turn_mask) = left_padded(first), left_padded(second)
    cache = flexdkv.prefill(model, context, context_mask)
    ids, mask = torch.cat([context, turn], 1), torch.cat([context_mask, turn_mask], 1)
    sequences, logits, _ = generate_logits(model, ids, attention_mask=mask, cache=cache, max_new_tokens=5)
    for row, (one, two) in enumerate(zip(first, second, strict=True)):
        alone, end = torch.cat([one, two, sequences[row, -5:]]), len(one) + len(two)
        assert_close(logits[row], reference.logits(alone, [(0, len(one)), (len(one), end)])[end - 1 : -1])


@pytest.mark.parametrize("prefilled", [False, True])
def test_sampled_copies(pair, ids, prefilled):
    model, reference = pair
    cache, turns = (flexdkv.prefill(model, ids[:, :290]), [(0, 290)]) if prefilled else (None, [(0, 300)])
    torch.manual_seed(0)
    sequences, _ = assert_generates(
        model, reference, ids, turns, 6, cache=cache, do_sample=True, num_return_sequences=3
    )
    assert len(sequences.unique(dim=0)) > 1


def test_beams_score_their_sequences_as_the_reference_does(pair, device):
    model, reference = pair
    prompts = [random_ids(n, seed=n, device=device)[0] for n in (300, 120)]
    ids, mask = left_padded(prompts)
    options = {"num_beams": 3, "num_return_sequences": 3, "length_penalty": 0.0, "max_new_tokens": 20}
    output = model.generate(
        ids, attention_mask=mask, output_scores=True, return_dict_in_generate=True, **options
    )
    for beam, (sequence, score) in enumerate(zip(output.sequences, output.sequences_scores, strict=True)):
        prompt, answer = prompts[beam // 3], sequence[300:]
        logits = reference.logits(torch.cat([prompt, answer]), [(0, len(prompt))])[len(prompt) - 1 : -1]
        assert score.item() == pytest.approx(
            logits.log_softmax(-1).gather(1, answer[:, None]).sum().item(), abs=1e-3
        )


def test_beams_share_their_context(make_pair, device):
    model, ids = make_pair(pattern=random_pattern(keep=1))[0], random_ids(4000, device=device)
    beams = model.generate(ids, num_beams=4, max_new_tokens=5, return_dict_in_generate=True).cache
    assert beams.nbytes < 1.4 * flexdkv.prefill(model, ids).nbytes


@pytest.mark.parametrize("drafts", ["lookup", "assistant", "patched assistant"])
@pytest.mark.parametrize("prefilled", [False, True])
def test_drafts_are_checked_against_the_pruned_cache(pair, device, drafts, prefilled):
    model, reference = pair
    ids = random_ids(100, device=device).repeat(1, 3)
    options = {"prompt_lookup_num_tokens": 30}  # longer than sink plus recent window, yet never pruned
    if drafts != "lookup":
        options = {"assistant_model": tiny_model(device=device)}
    if drafts == "patched assistant":
        flexdkv.patch(options["assistant_model"], random_pattern(), compile=False)
    cache, turns = (flexdkv.prefill(model, ids[:, :290]), [(0, 290)]) if prefilled else (None, [(0, 300)])
    assert_generates(model, reference, ids, turns, 25, cache=cache, **options)


@pytest.mark.parametrize("how", ["argument", "config"])
@pytest.mark.filterwarnings("ignore")
def test_chunked_prefill_prunes_once_and_runs_the_mlp_in_chunks(make_pair, ids, how):
    model, reference = make_pair()
    lengths = []
    model.model.layers[0].mlp.register_forward_pre_hook(lambda _, args: lengths.append(args[0].shape[1]))
    options = {"prefill_chunk_size": 64}
    options = options if how == "argument" else {"generation_config": GenerationConfig(**options)}
    assert_generates(model, reference, ids, [(0, 300)], **options)
    assert lengths[:5] == [64, 64, 64, 64, 44]


def test_a_long_prompt_is_chunked_unasked(make_pair, ids, monkeypatch):
    monkeypatch.setattr("flexdkv.engine.prefill.CHUNK_TOKENS", 128)
    model, reference = make_pair()
    norm, lengths = model.model.layers[1].input_layernorm, []
    norm.forward = lambda x, forward=norm.forward: lengths.append(x.shape[1]) or forward(x)
    assert_generates(model, reference, ids, [(0, 300)])
    assert max(lengths) == 128


@pytest.mark.parametrize("start", [lambda: None, DynamicCache, flexdkv.PackedCache])
def test_a_conversation_prunes_each_long_turn_against_its_own_end(pair, ids, start, device):
    model, reference = pair
    cache, turns, seen = start(), [], 0
    for length in (5, 150, 19, 20):
        turns.append((seen, ids.shape[1]))
        sequences, returned = assert_generates(model, reference, ids, turns, cache=cache)
        assert cache is None or returned is cache
        cache, seen = returned, sequences.shape[1] - 1
        assert cache.get_seq_length() == seen
        ids = torch.cat([sequences, random_ids(length, seed=length, device=device)], 1)


def test_questions_on_a_fork_a_copy_or_a_rewound_cache_are_independent(pair, ids, device):
    model, reference = pair
    cache = flexdkv.prefill(model, ids)
    for seed, reuse in enumerate([cache.fork, lambda: copy.deepcopy(cache), lambda: cache, lambda: cache]):
        question = torch.cat([ids, random_ids(9, seed=seed + 1, device=device)], 1)
        assert_generates(model, reference, question, [(0, 300)], cache=reuse())
        cache.crop(300 - cache.get_seq_length())


def test_only_the_new_tokens_may_be_passed_with_a_full_mask(make_pair, ids):
    model, reference = make_pair()
    cache = flexdkv.prefill(model, ids[:, :290])
    logits = generate_logits(
        model, ids[:, 290:], attention_mask=torch.ones_like(ids), cache=cache, max_new_tokens=1
    )[1]
    assert_close(logits[0, 0], reference.logits(ids[0], [(0, 290)])[-1])


def test_embeddings_as_the_prompt(make_pair, ids):
    model, reference = make_pair()
    answer = model.generate(inputs_embeds=model.get_input_embeddings()(ids), max_new_tokens=6)
    assert torch.equal(answer[0], reference.greedy(ids[0], [(0, 300)], 6)[300:])


def test_guidance_runs_a_second_cache(make_pair, ids):
    model, reference = make_pair()
    output = model.generate(
        ids,
        guidance_scale=2.0,
        negative_prompt_ids=ids[:, :100],
        max_new_tokens=3,
        output_scores=True,
        return_dict_in_generate=True,
    )
    sequence = output.sequences[0]
    wanted = reference.logits(sequence, [(0, 300)])[-2].log_softmax(-1)
    unwanted = reference.logits(torch.cat([ids[0, :100], sequence[300:]]), [(0, 100)])[-2].log_softmax(-1)
    assert_close(output.scores[-1][0], 2 * wanted - unwanted)


def test_streamers_and_stopping_criteria(make_pair, ids):
    class Collect(BaseStreamer, list):
        put = list.append

        def end(self):
            pass

    class AfterFive(StoppingCriteria):
        def __call__(self, input_ids, scores, **kwargs):
            return torch.tensor([input_ids.shape[1] == 305], device=input_ids.device)

    (model, reference), streamed = make_pair(), Collect()
    model.generate(ids, max_new_tokens=50, streamer=streamed, stopping_criteria=[AfterFive()])
    assert torch.cat(streamed[1:]).tolist() == reference.greedy(ids[0], [(0, 300)], 5)[300:].tolist()


def test_hidden_states_are_returned(make_pair, ids):
    model, _ = make_pair()
    output = model.generate(
        ids, num_beams=2, max_new_tokens=2, output_hidden_states=True, return_dict_in_generate=True
    )
    assert [[x.shape[:2] for x in step] for step in output.hidden_states] == [[(2, 300)] * 3, [(2, 1)] * 3]


def test_forks_answer_in_threads(make_pair, ids, device):
    model, reference = make_pair()
    cache, answers = flexdkv.prefill(model, ids), {}
    prompts = [torch.cat([ids, random_ids(5, seed=seed + 1, device=device)], 1) for seed in range(3)]

    def answer(number):
        answers[number] = generate_logits(model, prompts[number], cache=cache.fork(), max_new_tokens=150)

    threads = [threading.Thread(target=answer, args=(number,)) for number in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    for number in range(3):
        sequences, logits, _ = answers[number]
        assert_close(logits[0], reference.logits(sequences[0], [(0, 300)])[304:-1])


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"use_cache": False}, "unpruned"),
        ({"cache_implementation": "static"}, "own cache"),
        ({"cache_implementation": "paged"}, "own cache"),
        ({"output_attentions": True, "return_dict_in_generate": True}, "attention weights"),
        ({"token_healing": True}, "end of the prompt"),
        ({"attention_mask": torch.zeros(1, 300, dtype=torch.long)}, "nothing but padding"),
    ],
)
def test_what_cannot_work_is_refused(make_pair, ids, options, cause):
    with pytest.raises(ValueError, match=cause):
        make_pair()[0].generate(ids, max_new_tokens=2, **options)


def test_a_cache_that_does_not_continue_the_prompt_is_refused(make_pair, ids):
    model, reference = make_pair()
    cache = flexdkv.prefill(model, ids[:, :290])
    padded = torch.ones_like(ids).index_fill(1, torch.tensor([0], device=ids.device), 0)
    for options, cause in [
        ({"inputs": ids[:, 290:]}, "has seen 290 tokens"),
        ({"inputs": ids.repeat(2, 1)}, "1 sequences"),
        ({"inputs": ids, "attention_mask": padded}, "other padding"),
        ({"inputs": ids[:, :291], "attention_mask": padded[:, :291]}, "other padding"),
    ]:
        with pytest.raises(ValueError, match=cause):
            model.generate(cache=cache, max_new_tokens=1, **options)
    assert_generates(model, reference, ids, [(0, 290)], cache=cache)
    with pytest.raises(ValueError, match="cannot prune this DynamicCache"):
        model.generate(ids, cache=tiny_model(device=ids.device)(ids[:, :9]).cache, max_new_tokens=1)
    with pytest.raises(ValueError, match="patched"):
        flexdkv.unpatch(model)(ids[:, :1], cache=cache)


def test_continuous_batching_is_refused(make_pair):
    with pytest.raises(ValueError, match="paged cache"):
        make_pair()[0].generate_batch([[1, 2, 3]])
