"""`tune`: its flags, and its summary."""

import sys
from functools import partial
from typing import Annotated, Any

from typer import Argument, Option

from mep_cli.cli import options as o
from mep_cli.cli import printing, reports
from mep_cli.cli.flags import Flags
from mep_cli.cli.heads import PASSES, AllSplits
from mep_cli.cli.printing import count, say
from mep_cli.files.paths import is_standard_output
from mep_cli.job.options import (
    ExampleOptions,
    HeadOptions,
    NamingOptions,
    OutputOptions,
    RunOptions,
    TuneOptions,
)
from mep_cli.rules.tuning import PENALTIES

_POSITIVES = o.NAMING.only(
    "query_ids min_grade own_id labels_are ignore_label",
    qrels=Option(
        metavar="FILE",
        help="Graded documents for each query, as TREC or BEIR writes them. It needs --query-ids "
        "and --class-ids.",
    ),
    labels=Option(
        metavar="SRC",
        help="Instead of --qrels: each query's documents, as positions from 0 or as --class-ids.",
    ),
)
_CORPUS = o.HEAD.only(
    "no_bias",
    cosine=Option(metavar="SRC", help="The documents' embeddings, which are ranked by cosine."),
    dot=Option(metavar="SRC", help="The same, if they are ranked by dot product."),
    class_ids=Option(metavar="SRC", help="An id for each document."),
)
_KEYS = Flags(
    split_by=Option(
        metavar="SRC",
        help="A key for each query, such as a user. Its queries are held out together.",
    ),
)
_TUNE = Flags(
    strength=Option(
        metavar="N",
        min=1,
        max=len(PENALTIES),
        help=f"How many steps to take, up to {len(PENALTIES)}. By default held-out queries choose, "
        "and take none unless they gain.",
    ),
    moved_only=Option(
        "--moved-only", help="Write a table of just the documents that moved, with their ids."
    ),
    seed=Option(metavar="N", min=0, help="The same seed gives the same corpus."),
)
_OUTPUT = Flags(
    output=Option(
        "--output",
        "-o",
        metavar="OUT",
        help="FILE, - for standard output, or a folder for a corpus in shards. By default "
        "corpus.npy gives corpus.tuned.npy.",
    ),
    to=o.TO,
)


def _change(report: dict[str, Any], prefix: str) -> str:
    before, after = (report[f"{prefix}ndcg_{when}"] for when in ("before", "after"))
    return f"from {before:.1%} to {after:.1%}"


def _lines(report: dict[str, Any], piped: bool, is_moved_only: bool) -> list[str]:
    queries = count(report["rows"] - report["rows_skipped"], "judged query", "judged queries")
    documents = count(report["documents"], "document")
    lines = [f"Read {queries} from {report['input']}, and {documents} from {report['corpus']}"]
    held = count(report["rows_held_out"], "held-out query", "held-out queries")
    if not report["rows_held_out"]:
        lines.append(
            "No query could be held out: too few would be left without its copies and its key"
        )
    elif not report["strength"]:
        lines.append(
            f"nDCG@10 is {report['ndcg_before']:.1%} on {held}, and no strength raised it beyond "
            "chance without harming queries for new documents"
        )
    else:
        lines.append(f"nDCG@10 went {_change(report, '')} on {held}")
        if unshared := report["rows_unshared_held_out"]:
            lines.append(
                f"It went {_change(report, 'unshared_')} on the {unshared:,} whose documents had "
                "not been asked for before"
            )
    moved = (
        f"Moved {count(report['documents_moved'], 'document')}, at strength {report['strength']}"
    )
    lines.append(
        moved if report["strength"] else "The corpus is left as it was. --strength overrules that"
    )
    what = count(report["documents_moved"], "document") if is_moved_only else "the corpus"
    where = "standard output" if piped else report["output"]
    return [*lines, f"Wrote {what} to {where} in {report['seconds']:.1f} s"]


def _say(report: dict[str, Any], piped: bool, is_moved_only: bool) -> None:
    for line in _lines(report, piped, is_moved_only):
        say(f"{line}.", sys.stderr)


def tune(
    queries: Annotated[str, Argument(metavar="QUERIES", help=o.FIRST_ARGUMENT)],
    *,
    naming: Annotated[NamingOptions, _POSITIVES],
    corpus: Annotated[HeadOptions, _CORPUS],
    examples: Annotated[ExampleOptions, _KEYS],
    all_splits: AllSplits = False,
    tuning: Annotated[TuneOptions, _TUNE],
    results: Annotated[OutputOptions, _OUTPUT],
    hints: o.FileHints,
    run: Annotated[RunOptions, PASSES],
    dry_run: o.DryRun = False,
    json: o.Json = False,
    quiet: o.Quiet = False,
) -> int:
    """Move a corpus's embeddings so that queries like these find their documents.

    QUERIES has the queries' embeddings. They and their encoder stay as they are. The corpus is
    written as it came. A SRC is written like QUERIES.

    \b
    Examples:
      mep tune queries.npy --query-ids queries.jsonl:_id --qrels train.tsv \\
        --cosine corpus:emb --class-ids corpus:_id -o tuned/
      mep tune rows.parquet:emb --labels :intent --cosine names.npy --class-ids names.txt
    """
    from mep_cli.commands import tune as command
    from mep_cli.job.parse import job_of

    job = job_of("tune", queries, hints, naming, head=corpus, examples=examples)
    to_terminal = sys.stdout.isatty() and results.output == "-"
    with printing.progress_bar("Tuning", "rows", quiet or to_terminal) as progress:
        report = command.tune(job, tuning, results, run, all_splits, dry_run, progress)
    if dry_run:
        return reports.say_plan(report, json, quiet)
    piped = is_standard_output(report["output"])
    printing.say_summary(
        report, partial(_say, report, piped, tuning.moved_only), json, quiet, piped
    )
    return 0
