"""The reports of the commands, as text."""

import math
import sys
from collections.abc import Iterator
from decimal import ROUND_CEILING, Context
from typing import Any

from mep_cli.cli import printing
from mep_cli.cli.printing import count, say, say_table

_PROBLEMS = {
    "invalid": "is invalid: a NaN or null, an infinity on the wrong side or an absent label",
    "out_of_bounds": "has an entry outside the bounds",
    "not_optimal": "is not the nearest row to its scores",
}
_BAR = 44
_MEASURES = {
    "micro_f1": "micro-F1",
    "macro_f1": "macro-F1",
    "sets_right": "sets right",
    "recall_at_1": "recall@1",
    "recall_at_5": "recall@5",
    "recall_at_10": "recall@10",
    "mrr_at_10": "MRR@10",
    "ndcg_at_10": "nDCG@10",
}


def _shards(report: dict[str, Any]) -> str:
    if "shards" not in report:
        return ""
    parts = [(report["shards_resumed"], "already done"), (report["shards_failed"], "failed")]
    details = "".join(f", {number:,} {fate}" for number, fate in parts if number)
    return f" ({count(report['shards'], 'shard')}{details})"


def _some(names: list[str]) -> str:
    shown = names if len(names) <= 6 else [*names[:3], "...", names[-1]]
    return ", ".join(name[:40] for name in shown)


def _shape(sizes: list[int | None]) -> str:
    return " x ".join("?" if size is None else str(size) for size in sizes)


def _lines_of_plan(plan: dict[str, Any]) -> Iterator[tuple[str, str]]:
    if plan["shards"] is not None:
        yield "dataset", f"{count(plan['shards'], 'shard')} of {plan['input']}"
    for each in plan["inputs"]:
        names, held = each["columns"], f"{_shape(each['shape'])} of {each['dtype']}"
        columns = f", from {len(names):,} columns: {_some(names)}" * (len(names) > 1)
        yield each["use"].replace("_", " "), f"{each['name']}: {held}, in {each['format']}{columns}"
    if head := plan["head"]:
        bias = f"the bias {head['bias']}" if head["bias"] else "no bias"
        scale = f", times {head['scale']:g}" * (head["scale"] != 1)
        yield (
            "head",
            f"{head['product']} with {head['weight']} ({_shape(head['shape'])}), {bias}{scale}",
        )
    if head and head["class_ids"]:
        first = ", ".join(f"{name!r:.40}" for name in head["first_classes"])
        yield "classes", f"those of {head['class_ids']}, which start with {first}"
    yield from (("layout", says) for says in plan["layout"])
    if plan["positives"]:
        yield "positives", plan["positives"]
    if made := plan["projection"]:
        sparse = f", {made['sparse']} a row," if made["sparse"] else ""
        if made["negatives"]:
            sparse = f", the positives and {count(made['negatives'], 'negative')} a row,"
        margin = f"{printing.name_margin(made['margin'])} in {made['norm'].upper()}"
        yield "projection", f"{made['dtype']} {made['content']}{sparse} at {margin}"
    if output := plan["output"]:
        where = "standard output" if output["path"] == "-" else output["path"]
        held = "a folder of " * output["is_folder"] + output["format"]
        columns = f", with {_some(output['columns'])}" * bool(output["columns"])
        yield "output", f"{where}: {held}{columns}"
    if plan["unsettled"]:
        yield "not known yet", "; ".join(plan["unsettled"])


def say_plan(plan: dict[str, Any], json: bool, quiet: bool) -> int:
    """For `--dry-run`. Returns the exit status."""
    if json:
        printing.say_json(plan)
        return 0
    lines = list(_lines_of_plan(plan))
    width = max(len(title) for title, _ in lines)
    for title, text in lines:
        say(f"{title:{width}}  {text}")
    printing.say_notes(plan["notes"], quiet)
    return 0


def say_project(report: dict[str, Any], piped: bool, suggest_pipe: bool) -> None:
    rows, moved = report["rows"], report["rows_moved"]
    skipped, invalid = report["rows_skipped"], report["rows_invalid"]
    read = f"Read {count(rows, 'row')}"
    read += f" of {report['classes']:,} classes" if report["classes"] else ""
    read += f" from {report['input']}{_shards(report)}"
    fates = [
        (rows - moved - skipped - invalid, "already met it"),
        (skipped, "skipped for want of a positive or a negative"),
        (invalid, "invalid and copied"),
    ]
    margin = printing.name_margin(report["margin"])
    result = f"Moved {count(moved, 'row')} to {margin} in {report['norm'].upper()}"
    result += "".join(f"; {number:,} {fate}" for number, fate in fates if number)
    wrote = f"The {report['content']} are in {report['output']}"
    if report["kernel"]:
        path = f" ({report['vector_path']})" if report["vector_path"] else ""
        wrote = (
            f"Wrote {report['dtype']} {report['content']} to "
            f"{'standard output' if piped else report['output']} "
            f"in {report['seconds']:.1f} s, with the {report['kernel']} kernel{path} on "
            f"{report['device']}"
        )
    elif report.get("shards_failed") == report.get("shards"):
        wrote = "Wrote nothing"
    lines = [read, result, wrote]
    if truncated := report["rows_truncated"]:
        why = (
            "entries that moved were left out"
            if report["sparse"] or report["negatives"]
            else "classes that are not stored might move too"
        )
        lines.insert(2, f"Truncated {count(truncated, 'row')}: {why}")
    for line in lines:
        say(f"{line}.", sys.stderr)
    if suggest_pipe and not piped:
        say("To pipe the results instead, add -o -", sys.stderr)


def _say_head(report: dict[str, Any], lines: list[str]) -> None:
    path = f" ({report['vector_path']})" if report["vector_path"] else ""
    wrote = (
        f"Wrote the head to {report['output']} in {report['seconds']:.1f} s, with the "
        f"{report['kernel']} kernel{path} and products on {report['device']}"
    )
    for line in (*lines, wrote):
        say(f"{line}.", sys.stderr)


def _skipped(report: dict[str, Any]) -> str:
    skipped = report["rows_skipped"]
    return f"; {skipped:,} skipped for want of a label or a weight" if skipped else ""


def _doubted(low: dict[str, Any]) -> str:
    labels = " and ".join(f"{label!r:.60}" for label in low["labels"])
    row = f"row {low['row']} of {low['input']}"
    return f"Doubted: {row} has {labels}, but looks like {low['rival']!r:.60}"


def say_fit(report: dict[str, Any]) -> None:
    has_tags = "held_out_micro_f1" in report
    lines = [
        f"Read {count(report['rows'], 'row')} of width {report['width']:,} "
        f"{'with' if has_tags else 'in'} {report['classes']:,} {'tags' if has_tags else 'classes'} "
        f"from {report['input']}{_skipped(report)}"
    ]
    if held := report["rows_held_out"]:
        measure = "micro-F1" if has_tags else "accuracy"
        share = report.get("held_out_micro_f1", report["held_out_accuracy"])
        lines.append(
            f"Held-out {measure} is {share:.1%} on {count(held, 'row')}, at penalty "
            f"{report['penalty']:g}"
        )
    if answered := [f"{a['share']:.0%} at {a['accuracy']:g}" for a in report["answered"]]:
        lines.append(f"With --accuracy, predict would answer {', '.join(answered)}")
    pairs = (
        f"{c['label']!r:.60} taken for {c['taken_for']!r:.60} ({c['rows']:,})"
        for c in report["confused"][:3]
    )
    if confused := ", ".join(pairs):
        lines.append(f"Most often confused: {confused}")
    lines += map(_doubted, report.get("worst", [])[:3])
    lines.append(
        f"{'Converged' if report['converged'] else 'Did not converge'} on all rows: the duality "
        f"gap is {report['duality_gap'] / (report['objective'] or 1):.2%} of the objective, and "
        f"{report['share_meeting_margin']:.1%} of the rows meet margin {report['margin']:g}"
    )
    _say_head(report, lines)


def say_repair(report: dict[str, Any]) -> None:
    mended, labelled = report["rows_mended"], report["rows"] - report["rows_skipped"]
    met = f"; {labelled - mended:,} already met it" if labelled > mended else ""
    lines = [
        f"Mended {count(mended, 'row')} of {report['input']} to margin {report['margin']:g}"
        f"{met}{_skipped(report)}",
        f"Moved {report['classes_moved']:,} of the classes, by {report['distance']:.3g} in all",
        f"Kept the answers of {count(report['rows_kept'], 'row')}, checked in the stored "
        f"{report['dtype']} weights",
    ]
    if gave_way := report["gave_way"]:
        changed = sum(each["changed"] for each in gave_way)
        lines.append(
            f"{count(len(gave_way), 'other row')} gave way, such as row "
            f"{gave_way[0]['row']} of {gave_way[0]['input']}; {changed:,} changed the answer"
        )
    _say_head(report, lines)


def say_predict(report: dict[str, Any], piped: bool, may_abstain: bool) -> None:
    if may_abstain and (total := report["rows"]):
        answered = report["rows_answered"]
        say(f"Answered {answered:,} of {count(total, 'row')} ({answered / total:.1%}).", sys.stderr)
    where = "standard output" if piped else report["output"]
    rows = f"{count(report['rows'], 'row')} of {report['input']}{_shards(report)}"
    if report["device"]:
        took = f"in {report['seconds']:.1f} s, on {report['device']}"
        say(f"Wrote the answers for {rows} to {where} {took}.", sys.stderr)
    else:
        say(f"Wrote nothing new. {where} has the answers for {rows}.", sys.stderr)


def say_verify(report: dict[str, Any], keeps_invalid: bool) -> None:
    violating, not_optimal = report["rows_violating"], report["rows_not_optimal"]
    margin = printing.name_margin(report["margin"])
    bounded = (
        " or out of bounds"
        if any(wrong["problem"] == "out_of_bounds" for wrong in report["worst"])
        else ""
    )
    kept = report["rows_invalid"] if keeps_invalid else 0
    aside = [
        (report["rows_skipped"], "skipped for want of a positive or a negative"),
        (kept, "invalid and kept"),
    ]
    rest = "".join(f"; {number:,} {fate}" for number, fate in aside if number)
    if violating or not_optimal:
        faults = [(violating, f"short of {margin}{bounded}"), (not_optimal, "not optimal")]
        listed = ", ".join(f"{number:,} {fault}" for number, fault in faults if number)
        say(f"FAILED: of {count(report['rows'], 'row')}, {listed}{rest}. The worst:")
    else:
        verdict = (
            f"INCOMPLETE: {count(len(report['failures']), 'shard')} not checked. In the rest,"
            if report["failures"]
            else "OK:"
        )
        optimal = (
            f", and each is the nearest such row in {report['norm'].upper()}"
            if report["norm"]
            else ""
        )
        holds = "hold" if report["margin"] is None else "holds"
        checked = count(report["rows"] - report["rows_skipped"] - kept, "row")
        say(f"{verdict} {margin} {holds} exactly in {checked}{optimal}{rest}.")
    for wrong in report["worst"]:
        problem = _PROBLEMS.get(wrong["problem"]) or f"falls short by {wrong['shortfall']:.6g}"
        say(f"  {wrong['shard'] + ', ' if wrong['shard'] else ''}row {wrong['row']} {problem}")


def _bar(share: float) -> str:
    if "utf" not in (sys.stdout.encoding or "").lower():
        return "#" * math.ceil(share * _BAR)
    whole, eighths = divmod(math.ceil(share * _BAR * 8), 8)
    return "█" * whole + " ▏▎▍▌▋▊▉"[eighths]


def _say_quantiles(title: str, quantiles: dict[str, float]) -> None:
    say("")
    say(title)
    say_table(list(quantiles), [[f"{gap:.3g}" for gap in quantiles.values()]], ">" * len(quantiles))


def _say_histogram(edges: list[float], counts: list[int]) -> None:
    say("")
    say("Rows by gap")
    bins = zip(edges, edges[1:], counts, strict=False)
    lines = [[f"{lo:g}", "to", f"{hi:g}", f"{n:,}", _bar(n / max(counts))] for lo, hi, n in bins]
    say_table([], lines, ">>>><")


def _say_margins(margins: list[dict[str, Any]]) -> None:
    say("")
    say("Rows that already meet each margin; project would move the others")
    header = ["margin", "rows", "share"]
    lines = [[_margin_label(m["margin"]), f"{m['rows']:,}", f"{m['share']:.1%}"] for m in margins]
    if "rows_flipped" in margins[0]:
        header.append("still flip")
        lines = [[*line, f"{m['rows_flipped']:,}"] for line, m in zip(lines, margins, strict=True)]
    lines = [[*line, _bar(m["share"])] for line, m in zip(lines, margins, strict=True)]
    say_table([*header, ""], lines, f"{'>' * len(header)}<")


def _margin_label(margin: float | None) -> str:
    return "own" if margin is None else f"{margin:.15g}"


def _rounded_up(gap: float) -> str:
    return f"{float(Context(prec=6, rounding=ROUND_CEILING).create_decimal(gap)):.6g}"


def _say_flips(report: dict[str, Any]) -> None:
    say("")
    flipped = count(report["rows_flipped"], "row")
    say(f"{flipped} flipped: the gap is above 0 here, and not in the other scores.")
    if report["rows_flipped"]:
        say(f"No row with a gap above {_rounded_up(report['greatest_gap_flipped'])} flipped.")
    if report["gap_lost"]:
        _say_quantiles("Quantiles of the gap that is lost", report["gap_lost"])


def _say_worst(worst: list[dict[str, Any]], ends: tuple[str, str]) -> None:
    say("")
    say("Worst rows, with the columns of their least {} and greatest {}".format(*ends))
    titles = {
        "shard": "shard",
        "row": "row",
        "key": "key",
        "gap": "gap",
        "positive": "positive",
        "positive_id": "its id",
        "negative": "negative",
        "negative_id": "its id",
    }
    keys = [key for key in titles if worst[0].get(key) is not None]
    cells = [low | {"gap": f"{low['gap']:.4g}", "key": str(low.get("key"))[:40]} for low in worst]
    lines = [[str(low.get(key)) for key in keys] for low in cells]
    align = "".join("<" if key in ("shard", "key") else ">" for key in keys)
    say_table([titles[key] for key in keys], lines, align)


def say_stats(report: dict[str, Any]) -> None:
    aside = [
        (report["rows_skipped"], "lack a positive or a negative"),
        (report["rows_invalid"], "are invalid"),
        (report.get("rows_unseen"), "have a label that the head lacks"),
        (report.get("rows_out_of_bounds"), "leave the bounds"),
    ]
    say(f"{count(report['rows'], 'row')}{''.join(f'; {n:,} {why}' for n, why in aside if n)}.")
    if keys := [key for key in report if key in _MEASURES]:
        shares = [f"{report[key]:.2%}" for key in keys]
        say_table([_MEASURES[key] for key in keys], [shares], ">" * len(keys))
        say("")
    if not report["quantiles"]:
        return
    right, judged = report["rows_right"], report["rows"] - report["rows_skipped"]
    ends = ("negative", "positive") if "lower_is_better" in report else ("positive", "negative")
    say("A row's gap is its least {} minus its greatest {}.".format(*ends))
    say(f"Rows that are right, with a gap above 0: {right:,} of {judged:,} ({right / judged:.1%}).")
    _say_quantiles("Gap quantiles", report["quantiles"])
    _say_histogram(**report["histogram"])
    if "rows_flipped" in report:
        _say_flips(report)
    _say_margins(report["margins"])
    if report["worst"]:
        _say_worst(report["worst"], ends)
