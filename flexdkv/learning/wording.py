"""The facts hidden in filler and the questions about them. All of this text is model-written."""

import random
from collections.abc import Callable
from typing import NamedTuple

Value = Callable[[random.Random], str]


class Wording(NamedTuple):
    """A fact reads `lead`, a space, the value and a full stop. `{}` stands for its key."""

    lead: str
    question: str
    value: Value


class Phrasebook(NamedTuple):
    wordings: tuple[Wording, ...]
    keys: tuple[str, ...]


def digits(count: int) -> Value:
    return lambda rng: str(rng.randrange(10 ** (count - 1), 10**count))


def words(*pools: str) -> Value:
    """One word from each space-separated pool."""
    return lambda rng: " ".join(rng.choice(pool.split()) for pool in pools)


def letters_and_digits(rng: random.Random) -> str:
    return "".join(rng.choices("ABCDEFGHJKLMNPRSTUVWXYZ", k=2)) + "-" + digits(4)(rng)


def hexadecimal(rng: random.Random) -> str:
    return f"{rng.getrandbits(32):08x}"


def phrases(firsts: str, seconds: str) -> tuple[str, ...]:
    return tuple(f"{first} {second}" for first in firsts.split() for second in seconds.split())


_PERSON = words(
    "Alma Boris Chiara Dmitri Edith Farid Greta Hiro Ines Jonas Kavya Lucian Marta Nils Odile Pavel",
    "Abbott Brandt Castillo Dufour Eriksen Fontaine Galloway Haddad Ivanov Jansen Kowalski Lindqvist",
)
_THING = words(
    "rusty silent frozen hollow bitter woolly crooked gentle dusty clever sleepy polished",
    "walrus teapot violin cactus lantern pigeon anchor biscuit helmet compass turnip ladder",
)
_TOWN = words(
    "Port Lake Fort Mount Upper Saint", "Marlow Ansel Verity Quill Haddon Orrin Tamsin Belmar Corvin"
)

TRAINING = Phrasebook(
    (
        Wording("The access code for the {} is", "What is the access code for the {}?", digits(6)),
        Wording("The {} is run by", "Who runs the {}?", _PERSON),
        Wording("The password of the {} is", "Tell me the password of the {}.", _THING),
        Wording("The {} was moved to", "Where was the {} moved to?", _TOWN),
        Wording("Last year the {} sold exactly", "How many did the {} sell last year?", digits(5)),
        Wording("The licence of the {} is", "Look up the licence of the {}.", letters_and_digits),
        Wording("Checksum for the {}:", "Which checksum is listed for the {}?", hexadecimal),
        Wording("To reach the {}, dial", "What do I dial to reach the {}?", digits(7)),
        Wording("The {} opened in the year", "According to the text, when did the {} open?", digits(4)),
        Wording("The emblem of the {} shows a", "What does the emblem of the {} show?", _THING),
        Wording("Rent on the {} comes to", "How much is the rent on the {}?", digits(4)),
        Wording("Mail for the {} goes to box", "Which box takes mail for the {}?", digits(5)),
        Wording("The {} was designed by", "Name the designer of the {}.", _PERSON),
        Wording("Error reported by the {}:", "What error did the {} report?", letters_and_digits),
        Wording("Supplies reach the {} from", "Where do supplies for the {} come from?", _TOWN),
        Wording("The {} has a floor area of", "How large is the floor of the {}?", digits(4)),
        Wording("An invoice sent to the {} bears the ID", "What is the ID of the {}'s invoice?", hexadecimal),
        Wording("Visitors to the {} totalled", "How many people visited the {}?", digits(6)),
        Wording("Remember that the {} is insured under policy", "Which policy insures the {}?", digits(8)),
        Wording("The cat that lives in the {} belongs to", "Whose cat lives in the {}?", _PERSON),
        Wording("Bus route to the {} =", "Which bus goes to the {}?", letters_and_digits),
    ),
    phrases(
        "northern royal coastal ancient central private floating eastern little municipal alpine hidden",
        "bakery harbour museum orchard theatre foundry library vineyard airfield brewery stable clinic "
        "quarry chapel laundry prison casino windmill nursery garage bazaar college dairy lighthouse",
    ),
)

# Two more phrasebooks share no wording or key with training or with each other. The first fills the
# table that picks a pattern's default budget, so only the second is left to test a finished pattern.
HELD_OUT = Phrasebook(
    (
        Wording("The locker assigned to {} has the number", "Which locker does {} have?", digits(5)),
        Wording("{} booked the trip under reference", "Under what reference did {} book?", digits(6)),
        Wording("In the darts league {} scored", "What did {} score at darts?", digits(4)),
        Wording("The passport of {} is numbered", "What is the passport number of {}?", digits(7)),
        Wording("{} parks in bay", "In which bay does {} park?", digits(4)),
        Wording("The badge worn by {} says", "What does the badge of {} say?", digits(5)),
        Wording("{} bought the winning lottery entry,", "Which lottery entry did {} buy?", digits(6)),
        Wording("Yesterday's step count for {} was", "How many steps did {} take yesterday?", digits(5)),
    ),
    phrases(
        "Captain Doctor Aunt Judge", "Okafor Whitlock Moreau Tanaka Silva Petrov Nguyen Murphy Rossi Kaplan"
    ),
)
TEST = Phrasebook(
    (
        Wording("The serial number stamped on the {} reads", "Give the serial number on the {}.", digits(6)),
        Wording("Whoever wants the {} must quote ticket", "Which ticket is needed for the {}?", digits(5)),
        Wording("At auction the {} was lot", "Which lot was the {}?", digits(4)),
        Wording("The padlock on the {} opens with", "What opens the padlock on the {}?", digits(5)),
        Wording("Weighed in grams, the {} came out at", "What did the {} weigh?", digits(5)),
        Wording("The {} was shipped in container", "In which container was the {} shipped?", digits(7)),
        Wording("A patent on the {} was filed as", "How was the patent on the {} filed?", digits(6)),
        Wording("The museum catalogue lists the {} as item", "Which item is the {}?", digits(4)),
    ),
    phrases(
        "green heavy copper oval", "trunk piano kettle wardrobe bicycle telescope barrel clock saddle drum"
    ),
)

COPY_REQUESTS = ("Quote the text.", "Repeat one passage word for word.", "Copy a line from above.")

# The paper's recipe has its own narrow task. The shapes follow the paper; the words are ours.
PAPER_KEYS = "acorn badger canyon dolphin ember fern glacier heron island jungle kite lemon".split()  # noqa: SIM905
PAPER_PARTS = [
    pool.split()
    for pool in (
        "calm eager fancy grand jolly narrow quick warm",
        "red blue yellow black white orange pink brown",
        "chair pencil basket mirror hammer pillow bottle shovel",
    )
]
PAPER_SHAPES = {"numeric": "three groups of three digits", "verbal": "an adjective, a colour and an object"}
PAPER_QUESTIONS = (
    'What is the value of "{}"? It is {}. Reply with the value alone.',
    'Find the value given for "{}", which is {}, and write only that.',
)
