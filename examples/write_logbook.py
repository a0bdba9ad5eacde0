"""Writes logbook.txt, the fictional document that the README asks about: python examples/write_logbook.py"""

import random
from pathlib import Path

WEATHER = [
    "Fog lay over the sound until noon, and the horn was sounded every few minutes.",
    "A steady wind blew from the west, and the sea stayed rough all day.",
    "The morning was clear and cold, with frost on the gallery rail.",
    "Rain came in before dawn and did not let up until the evening.",
    "It was calm and bright, and the mainland hills were easy to see.",
    "Squalls passed over the island, one after another, through the afternoon.",
    "Low cloud hid the horizon, though the air was mild.",
]
WORK = [
    "We cleaned the lens and polished the brass.",
    "We painted the boathouse door and mended its hinge.",
    "We carried fuel up from the landing and checked the tanks.",
    "We cleared weed from the slipway at low tide.",
    "We oiled the clockwork and timed the turning of the light.",
    "We weeded the garden and lifted the last of a row of potatoes.",
    "We patched the roof of the store where the slates had slipped.",
    "We swept the tower stairs and washed the lantern windows.",
]
SIGHTS = [
    "Seals were lying on the outer rocks.",
    "A line of geese went by, heading south.",
    "Two trawlers passed close to the reef.",
    "Gannets were diving off the point.",
    "No vessel came in sight.",
    "A tanker stood far out to sea for most of the day.",
]
EVENTS = {
    14: "The new supply boat called for the first time. The name of the supply boat is Marigold.",
    37: "We fitted a lock to the fuel store. The code for the fuel store is 7294.",
    61: "A stray cat came ashore with the mail. We have named the cat Biscuit.",
}

rng = random.Random(0)
days = [
    " ".join([f"Day {day}.", rng.choice(WEATHER), EVENTS.get(day, rng.choice(WORK)), rng.choice(SIGHTS)])
    for day in range(1, 101)
]
Path(__file__).with_name("logbook.txt").write_text("\n\n".join(["The logbook of a lighthouse", *days]) + "\n")
