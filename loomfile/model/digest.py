"""Short content digests, and the one way that text becomes bytes."""

import hashlib
import json

LENGTH = 20


def digest(*values: object) -> str:
    """Returns a digest of the values. JSON keeps their boundaries, so ("ab", "c") and ("a", "bc") differ."""
    return digest_bytes(json.dumps(values, sort_keys=True).encode())


def digest_bytes(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:LENGTH]


def encode(text: str) -> bytes:
    return text.encode(errors="surrogateescape")


def decode(data: bytes) -> str:
    return data.decode(errors="surrogateescape")
