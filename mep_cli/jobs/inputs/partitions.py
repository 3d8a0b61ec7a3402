"""A column that is only in a file's path, as label is in label=0/part-0.parquet."""

import os
import re
from collections.abc import Iterator
from itertools import repeat
from urllib.parse import unquote

import numpy as np

from mep_cli.formats.blocks import Block
from mep_cli.formats.contents import Content
from mep_cli.formats.interface import Array, File, ReadPlan
from mep_cli.storage import paths

_NULLS = ("__HIVE_DEFAULT_PARTITION__", "NULL")
_BLOCK_ITEMS = 2**16


def partition_value(path: str, name: str) -> str | None:
    for folder in reversed(paths.absolute(path).split(os.sep)[:-1]):
        key, equals, value = folder.partition("=")
        if equals and unquote(key) == name:
            return unquote(value)
    return None


def _typed(text: str, content: Content) -> np.ndarray:
    if text in _NULLS:
        return np.array(np.nan)
    if re.fullmatch(r"-?(0|[1-9][0-9]{0,17})", text):
        return np.array(int(text))
    if text.lower() in ("true", "false"):
        return np.array(text.lower() == "true") if content == "mask" else np.array(text, object)
    is_float = re.fullmatch(r"-?[0-9]+\.[0-9]+([eE][-+]?[0-9]+)?", text)
    return np.array(float(text)) if is_float else np.array(text, object)


class PartitionColumn(Array):
    """It has its one value for each of the file's items, however many there are."""

    is_endless = True

    def __init__(self, file: File, name: str, text: str, content: Content) -> None:
        self.file, self.name, self.keys = file, f"{file.name}:{name}", (name,)
        self._value = _typed(text, content)
        self.dtype, self.shape = self._value.dtype, (None,)

    def blocks(self, plan: ReadPlan) -> Iterator[Block]:
        values = np.full(_BLOCK_ITEMS, self._value, self.dtype)
        is_null = self._value != self._value
        return repeat(Block(values, (), np.ones(_BLOCK_ITEMS, bool) if is_null else None))
