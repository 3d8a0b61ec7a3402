"""Where a job's rows are solved, and by which kernel."""

from dataclasses import dataclass
from typing import Any

from mep_cli.kernels.signature import KernelName
from mep_cli.rules.notes import Note


@dataclass(frozen=True)
class Placement:
    device: Any  # Of JAX; None if that was not needed.
    device_name: str
    kernel: KernelName
    vector_path: str  # Only the native kernel on a CPU has one.
    note: Note | None = None  # Why it runs in a slower way than it might, if nobody asked for that.
