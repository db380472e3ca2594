"""Randomness as a function of what it is for, so that resuming or splitting a batch changes none of it."""

import hashlib


def seed_for(*purpose: object) -> int:
    return int.from_bytes(hashlib.blake2b(repr(purpose).encode(), digest_size=7).digest())
