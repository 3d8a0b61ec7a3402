"""Keys, such as those of queries and groups, which are only compared."""

import hashlib
import re

import numpy as np

# As Python and np.savetxt write one. 007 is a string.
_WHOLE_NUMBER = re.compile(r"(-?(?:0|[1-9][0-9]{0,19}))(?:\.0*)?|(-?[0-9]\.[0-9]+e\+[0-9]+)")


def show_key(key: object) -> str:
    return repr(key[:60] if isinstance(key, str | bytes) else key)


def plain_key(key: object) -> int | str:
    """The same for 7, 7.0 and "7", since files differ in how they store a key."""
    if isinstance(key, int) or (isinstance(key, float) and key.is_integer()):
        return int(key)
    text = key.decode(errors="surrogateescape") if isinstance(key, bytes) else str(key)
    if not (whole := _WHOLE_NUMBER.fullmatch(text)):
        return text
    return int(whole[1]) if whole[1] else plain_key(float(text))


def key_hashes(keys: np.ndarray) -> np.ndarray:
    """Unlike Python's own, they are the same in every process. An integer is its own."""

    def hashed(key: int | str) -> int:
        if isinstance(key, int):
            return key % 2**64
        return int.from_bytes(hashlib.blake2b(key.encode(errors="replace"), digest_size=8).digest())

    if keys.dtype.kind in "iu":
        return keys.astype(np.uint64)
    return np.array([hashed(plain_key(key)) for key in keys.tolist()], np.uint64)


def key_changes(keys: np.ndarray) -> np.ndarray:
    """The indices of the keys that differ from the one before."""
    # Objects are slow to compare, but those at one address are equal.
    quick = np.frombuffer(keys.tobytes(), np.intp) if keys.dtype.hasobject else keys
    maybe = np.flatnonzero(quick[1:] != quick[:-1]) + 1
    return maybe[keys[maybe] != keys[maybe - 1]]
