"""Random streams that depend on their key and on nothing else."""

import hashlib
import json

import numpy as np


def seed_for(*key: int | str) -> int:
    """Returns a 63-bit seed that depends only on the key, such as `(seed, "noise", step, slot)`."""
    # Hashed, because NumPy gives [1, 2] and [1, 2, 0] the same stream.
    return int.from_bytes(hashlib.sha256(json.dumps(key).encode()).digest()[:8]) >> 1


def generator(*key: int | str) -> np.random.Generator:
    """Returns a new NumPy generator that is seeded by the key."""
    return np.random.default_rng(seed_for(*key))
