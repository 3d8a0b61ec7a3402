"""Takes JSON text apart and puts it together again, without changing how a value is written."""

import json
import re
from collections.abc import Iterator
from typing import Any

_DECODER = json.JSONDecoder(parse_int=str, parse_float=str)  # Only the extent of a value is needed.
_SIGN = re.compile(r"\s*(\S)\s*")

Path = tuple[str, ...]


def _after(text: str, at: int, signs: str) -> tuple[str, int]:
    match = _SIGN.match(text, at)
    if not match or match[1] not in signs:
        raise ValueError(f"expected {' or '.join(signs)} at character {at + 1}")
    return match[1], match.end()


def members(text: str) -> dict[str, str]:
    """The text of each member of an object. Raises ValueError if it is none."""
    found: dict[str, str] = {}
    sign, at = _after(text, 0, "{")
    if text[at : at + 1] == "}":
        sign, at = _after(text, at, "}")
    while sign != "}":
        _after(text, at, '"')
        key, at = _DECODER.raw_decode(text, at)
        _, start = _after(text, at, ":")
        at = _DECODER.raw_decode(text, start)[1]
        if key in found:
            raise ValueError(f"the key {key!r} is repeated")
        found[key] = text[start:at]
        sign, at = _after(text, at, ",}")
    if at < len(text):
        raise ValueError("something follows the object")
    return found


def _elements(text: str) -> Iterator[str]:
    sign, start = _after(text, 0, "[")
    while sign != "]" and text[start] != "]":
        end = _DECODER.raw_decode(text, start)[1]
        yield text[start:end]
        sign, start = _after(text, end, ",]")


def key_text(name: str) -> str:
    return f"{json.dumps(name, ensure_ascii=False)}: "


def paths_in(value: Any) -> Iterator[Path]:
    """Of the members, of objects at any depth of lists, that hold no object themselves."""
    if isinstance(value, list):
        for element in value:
            yield from paths_in(element)
    elif isinstance(value, dict):
        for key, member in value.items():
            for rest in list(paths_in(member)) or [()]:
                yield (key, *rest)


def pick(text: str, path: Path) -> str:
    """The member at `path`, inside the lists that are around its objects. Null where it is not."""
    if not path:
        return text
    if text.startswith("["):
        return f"[{', '.join(pick(element, path) for element in _elements(text))}]"
    return pick(members(text).get(path[0], "null"), path[1:]) if text.startswith("{") else "null"


def replace_member(text: str, path: Path, picked: str) -> str:
    """`text`, such that `pick` would give `picked`. A member that is not there is not added."""
    if not path:
        return picked
    if text.startswith("["):
        pairs = zip(_elements(text), _elements(picked), strict=True)
        return f"[{', '.join(replace_member(old, path, new) for old, new in pairs)}]"
    if not text.startswith("{") or path[0] not in (found := members(text)):
        return text
    found[path[0]] = replace_member(found[path[0]], path[1:], picked)
    return f"{{{', '.join(key_text(key) + value for key, value in found.items())}}}"
