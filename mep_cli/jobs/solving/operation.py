"""What `project` is asked to do with each row."""

from dataclasses import dataclass

from mep_cli.kernels.signature import KernelName, Request
from mep_cli.rules.movement import FREE, Movement
from mep_cli.rules.rows import Norm


@dataclass(frozen=True, kw_only=True)
class Operation:
    """A field that changes results must also go into `result_options` in dataset/recipes.py."""

    margin: float | None  # None if each row has its own.
    movement: Movement = FREE
    norm: Norm = "l2"
    levels: bool = False
    dtype: str | None = None
    keep_invalid: bool = False
    device: str = "auto"
    kernel: KernelName = "auto"
    chunk_rows: int | None = None

    @property
    def request(self) -> Request:
        return Request(
            self.norm, targets=not self.levels, levels=self.levels, movement=self.movement
        )
