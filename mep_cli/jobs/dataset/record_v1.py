"""Version 1 of the record, which is read in order to migrate it. Its entries are empty files:

_mep/v1/SHARD.record/                                    the dataset has this shard
_mep/v1/SHARD.record/DIGEST-MEETS-MOVED-SKIPPED-INVALID  it was finished, with these row counts
"""

from collections.abc import Iterator
from itertools import product

from mep_cli.jobs.dataset.recipes import digest
from mep_cli.jobs.destination import Destination
from mep_cli.jobs.inputs.sources import Sources
from mep_cli.jobs.solving.operation import Operation
from mep_cli.storage.paths import status_of


def finished_digests(
    sources: Sources, operation: Operation, destination: Destination, output: str
) -> Iterator[str]:
    """Those that version 1 would have given this shard. Their keys and their order are its format.

    It took in the device and the kernel, which change no result, so there is one for each.
    """
    hints, marking, movement = sources.hints, sources.marking, operation.movement
    if hints.delimiter or hints.quote:
        return
    inputs = {}
    for name, source in sources.all.items():
        file = status_of(source.path)
        inputs[name] = [source.name, file.st_size, file.st_mtime_ns, file.st_ino, file.st_ctime_ns]
    always = {
        "margin": operation.margin,
        "norm": operation.norm,
        "levels": operation.levels,
        "dtype": operation.dtype,
        "keep_invalid": operation.keep_invalid,
    }
    if_given = {
        "positive_columns": marking.positive_columns,
        "top": marking.top,
        "shift": marking.shift,
        "move": None if movement.move == "both" else movement.move,
        "bounds": [movement.low, movement.high] if movement.has_bounds else None,
    }
    options = always | {name: value for name, value in if_given.items() if value is not None}
    written = status_of(output)
    devices = (operation.device, "auto", "cpu", "gpu", "tpu")
    for device, kernel in product(devices, ("auto", "native", "portable")):
        placed = options | {"device": device, "kernel": kernel}
        recipe = digest(
            inputs, hints.header, placed, [destination.added_name, destination.format], digits=32
        )
        yield digest(recipe, [written.st_size, written.st_mtime_ns, written.st_ino], digits=32)
