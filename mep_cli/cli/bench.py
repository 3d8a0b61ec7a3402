"""`mep bench`."""

from dataclasses import asdict
from itertools import groupby
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from mep_cli.cli import options, printing
from mep_cli.cli.printing import say, say_table
from mep_cli.job.options import DtypeName
from mep_cli.rules.errors import MepError
from mep_cli.rules.rows import Norm
from mep_cli.rules.spelling import refuse

if TYPE_CHECKING:
    from mep_cli.bench.timing import Timed


def _refuse_unless(allowed: bool, why: str, **flags: object) -> None:
    if not allowed:
        refuse(why, **flags)


def bench(
    rows: Annotated[
        int | None, typer.Option(metavar="N", min=1, help="By default, enough for 4M entries.")
    ] = None,
    classes: Annotated[
        int | None, typer.Option(metavar="N", min=2, help="By default 1,000.")
    ] = None,
    positives: Annotated[
        int | None, typer.Option(metavar="K", min=1, help="In each row; by default 1.")
    ] = None,
    dtype: Annotated[DtypeName | None, typer.Option(help="By default float32.")] = None,
    norm: Annotated[Norm | None, typer.Option(help="By default both.")] = None,
    device: Annotated[str, options.DEVICE] = "auto",
    kernel: Annotated[
        Literal["auto", "native", "portable"], typer.Option(help=options.KERNELS)
    ] = "auto",
    suite: Annotated[
        bool, typer.Option("--suite", help="Time every shape, dtype and hard input, and the loss.")
    ] = False,
    loss: Annotated[
        bool, typer.Option("--loss", help="Time the loss and its gradient against cross-entropy.")
    ] = False,
    files: Annotated[
        bool, typer.Option("--files", help="Time whole commands on files, with their memory.")
    ] = False,
    row_options: Annotated[
        bool,
        typer.Option(
            "--options", help="Time --ids, --top, --bounds and --by against the plain command."
        ),
    ] = False,
    embeddings: Annotated[
        bool,
        typer.Option(
            "--embeddings",
            help="Time commands with --dot against the bare product and any faiss, and "
            "linear_loss against a cross-entropy head.",
        ),
    ] = False,
    fit: Annotated[
        bool,
        typer.Option(
            "--fit",
            help="Time fit and repair against logistic regression, with their accuracy (needs the "
            "sklearn extra).",
        ),
    ] = False,
    data: Annotated[
        list[str] | None,
        typer.Option(
            metavar="FILE",
            help="With --fit, instead of made-up clusters: a .npz of train, train_label, test and "
            "test_label. May be repeated.",
        ),
    ] = None,
    megabytes: Annotated[
        int | None,
        typer.Option(
            metavar="N",
            min=1,
            help="With --files: the size of the scores; by default 1,000. About five times that is "
            "needed in TMPDIR.",
        ),
    ] = None,
    scores: Annotated[
        str | None,
        typer.Option(metavar="FILE", help="Time this .npy against normal scores of its shape."),
    ] = None,
    mask: Annotated[
        str | None, typer.Option(metavar="FILE", help="With --scores: a .npy mask.")
    ] = None,
    labels: Annotated[
        str | None, typer.Option(metavar="FILE", help="With --scores: .npy class ids.")
    ] = None,
    repeats: Annotated[
        int | None,
        typer.Option(
            metavar="N",
            min=1,
            help="Turns for each rival; by default 21, or 5 for files and embeddings.",
        ),
    ] = None,
    json: options.Json = False,
    quiet: options.Quiet = False,
) -> int:
    """Time mep in turn with its rivals on this machine, and check what is timed.

    \b
    Examples:
      mep bench --classes 50257 --positives 20
      mep bench --suite --files
    """
    from mep_cli.bench import workloads
    from mep_cli.bench.timing import Setup

    is_single = not (suite or files or scores or row_options or embeddings or fit)
    _refuse_unless(
        is_single,
        "shapes one workload, but --suite, --files, --options, --embeddings, --fit and --scores "
        "have their own.",
        rows=rows,
        classes=classes,
        positives=positives,
        dtype=dtype,
    )
    _refuse_unless(files, "is for --files.", megabytes=megabytes)
    _refuse_unless(fit, "is for --fit.", data=data or None)
    _refuse_unless(scores is not None, "goes with --scores.", mask=mask, labels=labels)
    if loss and positives:
        raise MepError("--loss has one label a row, as cross-entropy does. Leave out --positives.")
    setup = Setup(device, kernel, norm, repeats)
    if rows:
        setup.least_entries = 0
    chosen: list[workloads.Workload] = []
    if suite:
        chosen += workloads.suite(setup)
    if scores:
        chosen += workloads.own(scores, mask, labels)
    if suite or loss:
        chosen += workloads.losses(setup, rows, classes, dtype)
    elif is_single:
        chosen += workloads.single(setup, rows, classes or 1000, positives or 1, dtype)
    if files:
        chosen += workloads.files(megabytes or 1000)
    if row_options:
        chosen += workloads.options()
    if embeddings:
        chosen += workloads.embeddings(setup)
    if fit:
        chosen += workloads.fits(data or [])

    results: list[Timed] = []
    with printing.progress_bar("Timing", "workloads", quiet) as progress:
        for done, workload in enumerate(chosen):
            progress(done, len(chosen))
            results += workload.run(setup)
    machine = setup.hardware()
    if json:
        printing.say_json({"hardware": machine, "results": [asdict(result) for result in results]})
    else:
        _say_results(results)
        say("; ".join(f"{key.replace('_', ' ')}: {fact}" for key, fact in machine.items() if fact))
    return 0


def _nanoseconds(count: float) -> str:
    return f"{count:.2f} ns" if count >= 0.1 else f"{count:.4f} ns"


def _cells(result: "Timed", rivals: list[str]) -> list[str]:
    if result.seconds is None:
        return ["", *[""] * len(rivals), result.note]
    time = _nanoseconds(result.time * 1e9) if result.entries else f"{result.seconds:.3g} s"
    ratios = [f"{ratio:.3g}" if (ratio := result.ratios.get(rival)) else "" for rival in rivals]
    memory = f"peak {result.peak_megabytes:.0f} MB" if result.peak_megabytes else ""
    return [time, *ratios, "; ".join(filter(None, [memory, result.note]))]


def _say_results(results: list["Timed"]) -> None:
    for section, group in groupby(results, key=lambda result: result.section):
        members = list(group)
        rivals = list(dict.fromkeys(rival for result in members for rival in result.ratios))
        unit = "an entry" if members[0].entries else "time"
        lines = [
            [
                result.work if i == 0 or result.work != members[i - 1].work else "",
                result.name,
                *_cells(result, rivals),
            ]
            for i, result in enumerate(members)
        ]
        say(section)
        say_table(
            ["", "", unit, *(f"x {rival}" for rival in rivals), ""],
            lines,
            f"<<>{'>' * len(rivals)}<",
        )
        say("")
    say(
        "Medians of rivals timed in turn. 'x clamp' is the time over the clamp's, so less is "
        "faster."
    )
