"""A plan in words and numbers, for `--dry-run`."""

from collections.abc import Iterator, Mapping

from mep_cli.files.columns import Columns
from mep_cli.files.formats import FORMATS
from mep_cli.plan.output import OutputPlan
from mep_cli.plan.plan import Plan


def _input(use: str, columns: Columns) -> dict[str, object]:
    dtype = "string" if columns.dtype.kind in "OUS" else columns.dtype.name
    # Text has no types. Its scores are read as float64, and its other numbers as they are written.
    if FORMATS[columns.file.format].is_text and columns.role != "scores" and dtype != "string":
        dtype = "number"
    return {
        "use": use,
        "name": columns.name,
        "format": columns.file.format,
        "columns": list(columns.keys),
        "shape": list(columns.shape),
        "dtype": dtype,
    }


def _head(plan: Plan) -> dict[str, object] | None:
    classes, matrix = plan.classes, plan.classes.matrix
    if not matrix:
        return None
    return {
        "weight": matrix.name,
        "shape": list(matrix.vectors.shape),
        "product": "cosine" if matrix.is_cosine else "dot",
        "bias": classes.names.get("bias"),
        "scale": plan.scale or 1.0,
        "class_ids": classes.ids and classes.ids.name,
        "first_classes": classes.ids.at(slice(3)).tolist() if classes.ids else [],
    }


def _unsettled(plan: Plan) -> Iterator[str]:
    asked, meaning, shape = plan.questions, plan.marking.labels, plan.shapes.scores
    if None in shape:
        yield "the count of rows" if None in shape[:-1] else "the lengths of the rows"
    if None in shape[:-1] and shape[-1] is None:
        yield "their lengths"
    if asked and asked.if_unproven:
        yield "whether all the columns are classes"
    if asked and asked.numbers:
        yield "whether labels are positions, or the numbers in the columns' names"
    if asked and asked.may_be_signs and shape[-1] == 2:
        yield "whether -1 is a class"
    if meaning:
        yield "which labels occur"
    yield from (f"whether {each.ours.name} and {each.theirs.name} agree" for each in plan.shared)


def describe(plan: Plan, has_vectors: bool) -> dict[str, object]:
    names = {"first": "embeddings" if has_vectors else "scores"}
    return {
        "inputs": [_input(names.get(use, use), columns) for use, columns in plan.columns.items()],
        "layout": [view.says for view in plan.views.views],
        "positives": plan.marking.says or None,
        "head": _head(plan),
        "unsettled": list(_unsettled(plan)),
    }


def _projection(metadata: Mapping[bytes, bytes]) -> dict[str, object] | None:
    if metadata[b"mep.content"] not in (b"targets", b"levels"):
        return None
    words = {key: metadata[f"mep.{key}".encode()].decode() for key in ("content", "dtype", "norm")}
    margin, sparse, negatives = map(metadata.get, (b"mep.margin", b"mep.sparse", b"mep.negatives"))
    sizes = {"sparse": sparse and int(sparse), "negatives": negatives and int(negatives)}
    return {**words, "margin": margin and float(margin), **sizes}


def describe_output(output: OutputPlan) -> dict[str, object]:
    """Array files have no columns to list, and text may have no header."""
    outline, format_ = output.placing.outline, output.format
    has_header = outline.is_added or (outline.origin.is_table and outline.origin.has_header)
    has_columns = format_.is_table and (has_header or not format_.is_text)
    columns = list(filter(None, outline.schema.names)) if has_columns else []
    return {
        "output": {
            "path": output.path,
            "is_folder": False,
            "format": format_.name,
            "columns": columns,
        },
        "projection": _projection(outline.schema.metadata),
        "notes": output.placing.notes,
    }
