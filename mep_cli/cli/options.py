"""The options that several commands share."""

import inspect
from collections.abc import Callable
from functools import wraps
from typing import Annotated, Any, Literal

import typer

from mep_cli.jobs.inputs.side_inputs import SIDE_INPUTS
from mep_cli.rules.errors import MepError
from mep_cli.rules.rows import Norm

DtypeName = Literal["float16", "bfloat16", "float32", "float64"]

Scores = Annotated[
    str,
    typer.Argument(
        metavar="SCORES",
        help="FILE, FILE:NAME for a column or an array, - for standard input, or a folder or "
        "quoted glob of shards.",
    ),
]
Margin = Annotated[
    float, typer.Option(metavar="M", help="How far every positive must lead every negative.")
]
NormOption = Annotated[Norm, typer.Option("--norm", help="The distance to minimise.")]
OnInvalid = Annotated[
    Literal["error", "keep"],
    typer.Option(help="For a row with a NaN or no finite answer: fail, or let it pass unchanged."),
]
Device = Annotated[str, typer.Option(metavar="NAME", help="auto, cpu, gpu or tpu, or as in gpu:1.")]
Kernel = Annotated[
    Literal["auto", "native", "portable"],
    typer.Option(help="native is C++ for CPUs; portable runs on any device."),
]
Header = Annotated[
    bool | None,
    typer.Option(
        "--header/--no-header",
        help="Whether a first line of numbers in a text is its header.",
        show_default=False,
    ),
]
Json = Annotated[
    bool, typer.Option("--json", help="Print the summary or report as one JSON object.")
]
Quiet = Annotated[bool, typer.Option("--quiet", "-q", help="No progress, summary or notes.")]


Command = Callable[..., int]
Sides = dict[str, str | None]


def with_side_inputs(command: Command) -> Command:
    """Typer sees an option for each side input in the place of the command's parameter `sides`."""
    annotations: dict[str, Any] = {
        name: Annotated[str | None, typer.Option(metavar="SRC", help=side.help)]
        for name, side in SIDE_INPUTS.items()
        if side.only_for in (None, command.__name__)
    }
    parameters = []
    for name, parameter in inspect.signature(command).parameters.items():
        if name != "sides":
            parameters.append(parameter)
            continue
        for side, annotation in annotations.items():
            parameters.append(parameter.replace(name=side, annotation=annotation, default=None))

    @wraps(command)
    def gathering(**given: Any) -> int:
        sides = {name: given.pop(name) for name in annotations}
        return command(sides=sides, **given)

    vars(gathering)["__signature__"] = inspect.Signature(parameters)
    gathering.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return gathering


def refuse_unless(allowed: bool, why: str, **given: object) -> None:
    """No flag is accepted and then ignored."""
    for name, value in given.items():
        if not allowed and value is not None and value is not False:
            raise MepError(f"--{name.replace('_', '-')} {why}")


def check_margin(margin: float, dtype: str | None = None) -> None:
    from mep_cli.rules.dtypes import FLOATS, working_dtype
    from mep_cli.rules.margins import enforced_margin

    enforced_margin(margin, working_dtype(FLOATS[dtype or "float64"]))
