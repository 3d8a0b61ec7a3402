"""A model's folder, in which each tensor is whole in one of the files."""

import json
import os
from contextlib import suppress
from typing import Any

from mep_cli.files import paths
from mep_cli.files.bytes import read_small
from mep_cli.rules.errors import MepError

_SINGLE, _INDEX = "model.safetensors", ".safetensors.index.json"


def _indexes_in(folder: str) -> list[str]:
    names = os.listdir(folder or ".")
    return sorted(os.path.join(folder, name) for name in names if name.endswith(_INDEX))


def entry_of(path: str) -> str:
    """The file that stands for a model's folder. As in transformers, a single one wins over an
    index, which an earlier save may have left. Any other path stands for itself."""
    if not paths.is_folder(path):
        return path
    if paths.is_file(single := os.path.join(path, _SINGLE)):
        return single
    index, *others = _indexes_in(path) or [path]
    if others:
        raise MepError(f"{path}: has several indexes, such as {index}. Name one in its place.")
    return index


def is_index(path: str) -> bool:
    return path.endswith(_INDEX)


def read_index(index: str) -> dict[str, str]:
    """The path of each tensor's file."""
    try:
        homes = json.loads(read_small(index))["weight_map"]
        return {key: os.path.join(os.path.dirname(index), home) for key, home in homes.items()}
    except (ValueError, KeyError, TypeError, AttributeError):
        raise MepError(f"{index}: is damaged, or has no weight_map. Download it again.") from None


def tensors_beside(shard: str) -> dict[str, str]:
    """As `read_index`, if an index in its folder lists that file."""
    with suppress(OSError, MepError):
        for index in _indexes_in(os.path.dirname(shard)):
            if paths.real(shard) in map(paths.real, {*(homes := read_index(index)).values()}):
                return homes
    return {}


def config_beside(path: str) -> dict[str, Any]:
    """The settings of its model. Those of the language model in a larger one are among them."""
    with suppress(MepError, ValueError, TypeError, AttributeError):
        config = json.loads(read_small(os.path.join(os.path.dirname(path), "config.json")))
        return dict(config | (config.get("text_config") or config.get("llm_config") or {}))
    return {}
