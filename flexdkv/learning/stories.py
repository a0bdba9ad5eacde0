"""Generated stories and facts to calibrate on, so that it needs no download. All of this text is model-written."""

import random
import re

from flexdkv.learning.wording import TRAINING, Phrasebook, Value, Wording, phrases

_WORDS = {
    "who": "Anwen|Bram|Corin|Delia|Emeka|Freya|Goran|Hanne|Ilya|Jun|Katya|Leif|Mirela|Nasir|Oona|Piet|Rosa|Sunil",
    "trade": "ferryman|weaver|doctor|surveyor|cook|soldier|teacher|beekeeper|clerk|smith|painter|sailor|judge",
    "place": "market|river|mill|forest|harbour|tower|valley|inn|bridge|school|mine|garden|station|island|castle",
    "thing": "letter|ring|map|knife|basket|coat|book|lamp|key|purse|horse|boat|mirror|flute|rope|loaf|chest",
    "kind": "old|small|broken|golden|strange|heavy|narrow|wet|splendid|plain|dark|foreign|empty|stolen|warm",
    "mood": "afraid|glad|ashamed|angry|tired|curious|proud|lonely|hopeful|puzzled|grateful|restless",
    "did": "found|sold|hid|mended|lost|carried|borrowed|examined|dropped|painted|buried|wrapped|counted",
    "went": "walked|hurried|rode|crept|returned|climbed|wandered|ran|sailed|was sent",
    "when": "One morning|That night|In the spring|Three days later|Before dawn|At last|After supper|Next year",
    "why": "the rain would not stop|nobody else would go|the money had run out|a debt was due|the road was "
    "closed|the harvest had failed|a child was ill|it was getting late|the war had ended|guests were coming",
    "act": "wait until morning|tell the truth|ask for help|leave the town|pay the price|keep it secret|start "
    "again|write to the family|open the gate|follow the tracks|light a fire|learn a trade",
}
_SENTENCES = (
    "{when} {A} {went} to the {P}, because {why}.",
    "There {A} {did} a {kind} {thing}, and felt very {mood}.",
    '"Where is the {T}?" asked {B}. "I {did} it near the {place}," said {A}.',
    "{B}, who had once been a {trade}, advised {A} to {act}.",
    "The {P} was {kind} and {kind}, and the people who lived beside it were often {mood}.",
    "It was said that the {T} had belonged to a {trade}, who {did} it when {why}.",
    '"We must {act}," {B} whispered, "or the {trade} will be {mood}."',
    "{A} did not want to {act}, but {why}, so there was little choice.",
    "{when} a {mood} {trade} {went} past the {place} with {number} coins and a {thing}.",
    "Neither of them spoke of the {T} again until they reached the {kind} {place}.",
    "If {B} had not {did} the {thing}, they would have had to {act}.",
    "For {number} days {A} stayed at the {P}, growing more {mood} all the while.",
    '"How {kind} it looks!" cried the {trade}, and {went} off to the {place}.',
    "So {A} and {B} agreed to {act}, and the {T} was {did} at the {place}.",
)


def stories(characters: int, rng: random.Random) -> str:
    """At least this much text, in chapters that each have people, a place and an object of their own."""
    chapters: list[str] = []
    while characters > 0:
        cast = {
            slot: _fill(f"{{{kind}}}", rng) for slot, kind in zip("ABP", ("who", "who", "place"), strict=True)
        }
        cast["T"] = _fill("{kind} {thing}", rng)
        sentences = [_fill(sentence, rng, cast) for sentence in rng.sample(_SENTENCES, rng.randint(5, 10))]
        chapters.append(f"{cast['A']} and the {cast['T']}\n\n{' '.join(sentences)}")
        characters -= len(chapters[-1])
    return "\n\n".join(chapters)


def _fill(template: str, rng: random.Random, cast: dict[str, str] | None = None) -> str:
    known = {"number": str(rng.randint(2, 90)), **(cast or {})}
    return re.sub(
        r"\{(\w+)\}", lambda slot: known.get(slot[1]) or rng.choice(_WORDS[slot[1]].split("|")), template
    )


def _phrase(template: str) -> Value:
    return lambda rng: _fill(template, rng)


# Events, as people ask about them, and some of the codes and names that `learn` uses.
EVENTS = Phrasebook(
    (
        Wording("The {} left home because", "Why did the {} leave home?", _phrase("{why}")),
        Wording(
            "Under the floor the {} discovered", "What did the {} discover?", _phrase("a {kind} {thing}")
        ),
        Wording("On hearing the news the {} felt", "How did the {} feel about the news?", _phrase("{mood}")),
        Wording("In the end the {} decided to", "What did the {} decide to do?", _phrase("{act}")),
        Wording("The {} was rescued by", "Who rescued the {}?", _phrase("{who} the {trade}")),
        Wording("All winter the {} slept in", "Where did the {} sleep?", _phrase("the {kind} {place}")),
        Wording(
            "As a reward the {} was given", "What was the {}'s reward?", _phrase("a {thing} and a {thing}")
        ),
        Wording(
            "When the bell rang, the {}", "What did the {} do at the bell?", _phrase("{did} the {thing}")
        ),
        Wording("The {} wept because", "What made the {} cry?", _phrase("{why}")),
        Wording("The {} promised to", "What was the promise of the {}?", _phrase("{act}")),
        *(TRAINING.wordings[index] for index in (0, 2, 3, 5, 6, 12)),
    ),
    phrases(
        "young tall blind merry poor wise lame greedy silent youngest",
        "shepherd queen tailor miller fox giant widow hunter prince monk baker pedlar",
    ),
)
