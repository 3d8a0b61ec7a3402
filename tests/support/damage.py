"""Seeded damage to a file."""

import random

SIGNS = b"0123456789-+.,;:e \t\n\r\"'[]{}()#\\\0\xff"


def mutations(data, seed, count, within=None):
    rng = random.Random(seed)
    for _ in range(count):
        changed = bytearray(data)
        for _ in range(rng.choice([1, 1, 2, 4])):
            at = rng.randrange(max(1, min(within or len(changed), len(changed))))
            new = bytes([rng.choice(SIGNS) if rng.random() < 0.7 else rng.randrange(256)])
            start, stop, new = rng.choice(
                [(at, at + 1, new)] * 4
                + [
                    (at, at, new),
                    (at, at + rng.randint(1, 4), b""),
                    (at, len(changed), b""),
                    (at, at, b"9" * 12),
                ]
            )
            changed[start:stop] = new
        yield bytes(changed)
