"""Seeds that depend on what is sampled, never on which worker samples it."""

import hashlib


def derive_seed(*parts: int | str) -> int:
    """A hash, since vLLM gives sample i the seed + i and consecutive seeds would collide."""
    digest = hashlib.blake2b(repr(parts).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "big") >> 2
