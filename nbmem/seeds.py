"""Random seeds that depend only on what they are for.

A run keeps no random state. Each draw is seeded by its purpose, such as the step and the example. So neither resuming a
run nor splitting a batch changes any of its randomness.
"""

import hashlib


def seed_for(*purpose: object) -> int:
    """Return a 56-bit seed that is the same for the same arguments, in every process and on every machine."""
    return int.from_bytes(hashlib.blake2b(repr(purpose).encode(), digest_size=7).digest())
