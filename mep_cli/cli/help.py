"""How `--help` lays out a command: its options go in groups, by what they are for."""

import re
from typing import Any

from typer.core import TyperCommand

_FOR_ROWS = {
    "The margin": "margin row_margins lower_is_better",
    "The positives; exactly one of these is required": (
        "mask labels groups qrels positive_columns top"
    ),
    "What to compare with": "scores against against_ids against_dot against_bias",
    "How rows are made": "axis where shift by ids label_scores column_groups",
    "What labels mean": "labels_are class_ids query_ids own_id min_grade ignore_label",
    "Scores from embeddings": "dot bias no_bias cosine scale",
    "The projection": "norm move bounds dtype on_invalid",
    "The results": "output to levels sparse negatives log_probs rows classes plot dry_run",
    "How files are read": (
        "header footer delimiter quote encoding no_end_marker integers pair_by_position"
    ),
    "Folders of shards": "resume shard scheduler",
    "Where it runs": "device kernel chunk_rows",
}
_FOR_HEADS = {
    "The rows": (
        "labels mask tags labels_are ignore_label weights split_by all_splits keep give_way"
    ),
    "The head": "dot cosine bias no_bias scale class_ids margin penalty balanced tolerance seed",
    "The results": "output to top accuracy unknown rows dry_run",
    **{
        title: _FOR_ROWS[title]
        for title in ("How files are read", "Folders of shards", "Where it runs")
    },
}
_FOR_TUNE = {
    "The queries' positives": "qrels query_ids min_grade own_id labels labels_are ignore_label",
    "The corpus": "cosine dot class_ids no_bias",
    "How far it moves": "strength split_by all_splits seed",
    "The results": "output to moved_only dry_run",
    **{title: _FOR_ROWS[title] for title in ("How files are read", "Where it runs")},
}
_FOR_BENCH = {
    "One workload, which is what runs by default": "rows classes positives dtype",
    "Other workloads": "suite loss files megabytes row_options embeddings fit data",
    "Your own scores": "scores mask labels",
    "How they run": "norm device kernel repeats",
}
_GROUPS = {
    "bench": _FOR_BENCH,
    "tune": _FOR_TUNE,
    **dict.fromkeys(("fit", "predict", "repair"), _FOR_HEADS),
}


def _without_range(usage: str, text: str) -> tuple[str, str]:
    """Typer adds one such as [2<=x<=134217728]. A number outside it gets an error that says so."""
    return usage, re.sub(r"\s*\[[\d<>=]*x[<>=\d]*\]|; [\d<>=]*x[<>=\d]*(?=\])", "", text)


class GroupedCommand(TyperCommand):
    def groups(self, parameters: list[Any]) -> dict[str, list[Any]]:
        """By their titles. No group is empty."""
        options = {p.name: p for p in parameters if p.param_type_name == "option"}
        groups = {"Argument": [p for p in parameters if p.name not in options]}
        for title, names in _GROUPS.get(self.name or "", _FOR_ROWS).items():
            groups[title] = [options.pop(name) for name in names.split() if name in options]
        groups["Messages"] = list(options.values())
        return {title: members for title, members in groups.items() if members}

    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        arguments = [p.metavar or "" for p in self.params if p.param_type_name == "argument"]
        return [*arguments, "[OPTIONS]"]

    def format_options(self, ctx: Any, formatter: Any) -> None:
        for title, members in self.groups(self.get_params(ctx)).items():
            with formatter.section(title):
                formatter.write_dl([_without_range(*m.get_help_record(ctx)) for m in members])
