"""The options that several commands share."""

from typing import Annotated, Literal

import typer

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
    float | None, typer.Option(metavar="M", help="How far every positive must lead every negative.")
]
Bounds = Annotated[
    tuple[float, float] | None,
    typer.Option(metavar="LO HI", help="Keep the targets within these. Either may be -inf or inf."),
]
MoveName = Literal["both", "positives", "negatives"]
NormOption = Annotated[Norm, typer.Option("--norm", help="The distance to minimise.")]
OnInvalid = Annotated[
    Literal["error", "keep"],
    typer.Option(help="For a row with a NaN or no finite answer: fail, or let it pass unchanged."),
]
Device = Annotated[str, typer.Option(metavar="NAME", help="auto, cpu, gpu or tpu, or as in gpu:1.")]
Kernel = Annotated[
    Literal["auto", "native", "portable"],
    typer.Option(help="native is compiled, for CPUs and NVIDIA GPUs; portable runs on any device."),
]
Sparse = Annotated[
    int | None,
    typer.Option(
        metavar="K",
        min=2,
        max=2**27,
        help="The targets are K entries a row, with their ids: the positives, and then the highest "
        "negatives.",
    ),
]
Json = Annotated[
    bool, typer.Option("--json", help="Print the summary or report as one JSON object.")
]
Quiet = Annotated[bool, typer.Option("--quiet", "-q", help="No progress, summary or notes.")]


def refuse_unless(allowed: bool, why: str, **given: object) -> None:
    """No flag is accepted and then ignored."""
    for name, value in given.items():
        if not allowed and value is not None and value is not False:
            raise MepError(f"--{name.replace('_', '-')} {why}")


def check_margin(margin: float | None, dtype: str | None = None) -> None:
    from mep_cli.rules.dtypes import dtype_named, working_dtype
    from mep_cli.rules.margins import enforced_margin

    enforced_margin(0 if margin is None else margin, working_dtype(dtype_named(dtype or "float64")))
