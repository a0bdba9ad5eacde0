"""`learn`: check the request, train a recipe, measure the result and choose its default budget."""

import warnings
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from flexdkv.files import PathLike
from flexdkv.hf.support import inspect_model, window_of
from flexdkv.identity import digest, landmarks, model_identity, tokenizer_identity
from flexdkv.learning import default, paper, table, text
from flexdkv.learning.checkpoint import Checkpoint
from flexdkv.learning.documents import Writer
from flexdkv.learning.frozen import frozen, require_output_layer
from flexdkv.learning.geometry import QUESTION_ROOM, blank_pattern
from flexdkv.learning.library import store_of
from flexdkv.learning.rankings import RANKINGS, Ranking
from flexdkv.learning.recipe import Progress, Recipe, Workshop
from flexdkv.learning.recording import Recordings
from flexdkv.learning.retrieval import retrieval_profile
from flexdkv.learning.team import Team
from flexdkv.learning.training import train
from flexdkv.learning.wording import HELD_OUT
from flexdkv.pattern import Pattern
from flexdkv.pattern.store import LEARNED

_LONGEST_DEFAULT = {"cuda": 131072, "cpu": 8192}


def learn(
    model: Any,
    tokenizer: Any,
    *,
    length: int | None = None,
    texts: Sequence[str] | None = None,
    recipe: str = "default",
    ranking: str | Ranking = "head_and_distance",
    ratio: float | None = None,
    block: int | None = None,
    sink: int | None = None,
    recent: int | None = None,
    documents: int | None = None,
    steps: int | None = None,
    batch: int | None = None,
    held_out: int = table.DOCUMENTS,
    memory_gb: float = 4.0,
    seed: int = 0,
    checkpoint: PathLike | None = None,
    progress: Progress | None = None,
) -> Pattern:
    """Learn which distances each layer and KV head should keep. The model is left as it was.

    Inside a `torch.distributed` group, every process calls this alike and gets the same pattern.
    With the default ranking and a held-out table, a copy goes to the user's cache folder, where `patch` finds it.

    Args:
        length: The longest context to cover. Default: the model's window, up to 128K on a GPU, 8K on a CPU.
        texts: Your own documents, as strings, in place of the built-in filler. Their end is held out.
        recipe: "default" or "paper".
        ranking: How the default recipe ties its scores: "head_and_distance", "head", "distance", "span", or
            a function from a blank pattern to a module that returns scores.
        ratio: The share of query-head bins that the paper's recipe keeps. Default: 0.2.
        block, sink, recent: The pattern's geometry. Default: scaled to `length`.
        documents, steps: How many contexts the default recipe prefills, and how many updates a recipe makes.
        batch: Contexts in one step of the default recipe. Default: one per process.
        held_out: Documents for the table that picks the default budget. With 0 there is no table, and the
            default budget is everything: choose one with `Pattern.at`.
        memory_gb: Room for prefilled contexts beyond the one in use. It changes the time, not the result.
        checkpoint: A file to save progress in, and to resume from if it exists. Deleting it is up to you.
        progress: Called with (stage, done, total).
    """
    team = Team()
    _check_counts(1, length=length, documents=documents, steps=steps, batch=batch)
    _check_counts(0, held_out=held_out)
    require_output_layer(model)
    with frozen(model):
        architecture = inspect_model(model)
        length, document_length = _lengths(model, length)
        blank = blank_pattern(architecture, length, block, sink, recent)
        if document_length <= blank.sink + blank.recent + blank.block:
            raise ValueError(f"length {length} leaves no room for a question in the model's window")
        own = None if texts is None else text.split_own_text(tokenizer, _as_list(texts), document_length)
        shop = Workshop(
            model,
            Writer(tokenizer),
            blank,
            document_length,
            Recordings(model, memory_gb * 2**30),
            team,
            seed,
            progress or (lambda stage, done, total: None),
        )
        chosen: Recipe
        if recipe == "default":
            _refuse_unused(recipe, ratio=ratio)
            fillers = [own[0]] if own else text.training_texts()
            documents = documents or default.default_documents(blank.bins)
            steps, batch = steps or default.STEPS_PER_DOCUMENT * documents, batch or team.size
            chosen = default.DefaultRecipe(shop, fillers, _find_ranking(ranking), documents, steps, batch)
            options = {
                "ranking": getattr(ranking, "__name__", ranking),
                "documents": documents,
                "batch": batch,
            }
        elif recipe == "paper":
            tied = None if ranking == "head_and_distance" else ranking
            _refuse_unused(recipe, ranking=tied, documents=documents, batch=batch)
            fillers, ratio = [own[0] if own else text.REPEATED_SENTENCE], 0.2 if ratio is None else ratio
            chosen, options = paper.PaperRecipe(shop, fillers, ratio, steps or paper.STEPS), {"ratio": ratio}
        else:
            raise ValueError(f'recipe must be "default" or "paper", not {recipe!r}')
        settings = options | {
            "model": model.name_or_path,
            "dtype": str(model.dtype).removeprefix("torch."),
            "recipe": recipe,
            "length": length,
            "steps": chosen.steps,
            "seed": seed,
            "text": digest(fillers),
        }
        saved = None
        if checkpoint is not None:
            inputs = {
                "model": model_identity(model, fresh=True),  # not its name, which a copy does not share
                "tokenizer": tokenizer_identity(tokenizer),
                "block": blank.block,
                "sink": blank.sink,
                "recent": blank.recent,
            }
            saved = Checkpoint(checkpoint, settings | inputs)
        train(chosen, shop, saved)
        info = settings | {
            "prefills": sum(team.gather(shop.recordings.prefills)),
            "landmarks": landmarks(model),
        }
        pattern = replace(chosen.pattern(), info=info)
        shop.recordings.clear()
        if recipe == "default":
            pattern = pattern.at(1)
        if held_out:
            pattern = _with_table(pattern, shop, own[1] if own else text.held_out_text(), held_out)
            if recipe == "default":  # the paper's recipe trains for one budget, so that one stays
                pattern = pattern.at(table.default_budget(pattern.info["held_out"]))
    if held_out and team.leads and ranking == "head_and_distance":  # the others are baselines
        store_of(model).write(LEARNED, pattern)
    return pattern


def _with_table(pattern: Pattern, shop: Workshop, filler: str, documents: int) -> Pattern:
    """The pattern with its held-out table, and with the retrieval profile that the dense passes give."""
    blank, mine = shop.blank, shop.team.share(range(documents))
    budgets = table.budgets(pattern)
    results = []
    for done, index in enumerate(mine):
        shop.progress("Measuring", done, len(mine))
        rng = shop.rng("held out", index)
        samples = table.draw_samples(shop.model, shop.writer, blank, filler, HELD_OUT, shop.length, rng)
        results.append((index, *table.measure(samples, blank, budgets)))
        del samples  # frees the prefill before the next is made
    results = sorted((result for part in shop.team.gather(results) for result in part), key=lambda r: r[0])
    rows = [
        {"keep": 1.0 if name == table.DENSE else float(name)}
        | table.summarise([tallies[name] for _, tallies, _ in results])
        for name in (*budgets, table.DENSE)
    ]
    if not table.dense_can_answer(rows):
        warnings.warn(
            f"the dense model answers only {rows[-1]['correct']} of {rows[-1]['questions']} questions at "
            f"{shop.length} tokens, so the table judges by KL alone; a shorter length may suit it better",
            stacklevel=3,
        )
    retrieval = pattern.retrieval
    if retrieval is None:
        retrieval = retrieval_profile((one for _, _, seen in results for one in seen), blank.bins)
    return replace(pattern, retrieval=retrieval, info=pattern.info | {"held_out": rows})


def _lengths(model: Any, length: int | None) -> tuple[int, int]:
    """The pattern's reach, and the length of the documents that teach it."""
    longest = _LONGEST_DEFAULT.get(model.device.type, _LONGEST_DEFAULT["cpu"])
    window = window_of(model.config)
    length = length or min(window, longest)
    if length > window:
        raise ValueError(f"length {length} is beyond the model's window of {window} tokens")
    return length, min(length, window - QUESTION_ROOM)


def _find_ranking(ranking: str | Ranking) -> Ranking:
    if callable(ranking):
        return ranking
    if ranking not in RANKINGS:
        raise ValueError(f"ranking must be one of {', '.join(RANKINGS)}, not {ranking!r}")
    return RANKINGS[ranking]


def _as_list(texts: Sequence[str]) -> Sequence[str]:
    return [texts] if isinstance(texts, str) else texts


def _check_counts(least: int, **counts: int | None) -> None:
    for name, count in counts.items():
        if count is not None and (not isinstance(count, int) or count < least):
            raise ValueError(f"{name} must be a whole number of at least {least}, not {count!r}")


def _refuse_unused(recipe: str, **options: object) -> None:
    if given := [name for name, value in options.items() if value is not None]:
        raise ValueError(f"the {recipe} recipe takes no {' or '.join(given)}")
