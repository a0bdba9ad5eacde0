"""A tiny tokenizer, and a request small enough to learn in a second."""

from functools import cache

from tiny import tiny_model
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast

from flexdkv.learning import wording

VOCABULARY = 600
TEMPLATE = (
    "{% for turn in messages %}<|{{ turn.role }}|>\n{{ turn.content }}\n{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>\n{% endif %}"
)
SMALL = {"length": 320, "block": 32, "sink": 16, "recent": 16, "documents": 2, "steps": 12, "held_out": 0}
SMALL_PAPER = {"length": 224, "block": 48, "sink": 16, "recent": 16, "recipe": "paper", "held_out": 0}


@cache
def tiny_tokenizer(chat=True):
    core = Tokenizer(models.BPE())
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    text = [part for one in wording.TRAINING.wordings for part in one[:2]] + list(wording.PAPER_QUESTIONS)
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=VOCABULARY, initial_alphabet=alphabet, show_progress=False)
    core.train_from_iterator([*text, wording.PAPER_SHAPES["verbal"], "\nThe value of"], trainer)
    return PreTrainedTokenizerFast(tokenizer_object=core, chat_template=TEMPLATE if chat else None)


def learner_model(family="llama", **overrides):
    return tiny_model(family, vocab_size=VOCABULARY, **overrides)
