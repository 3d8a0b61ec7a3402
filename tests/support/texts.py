"""Making small texts, and running `mep` on them."""

from pathlib import Path

from support.cases import FOUR_LABELS


def run(mep, text, options, name="in.txt"):
    """Projects and verifies. Returns the text that was written."""
    Path(name).write_text(text)
    source, _, options = options.partition(" ")
    job = f"{options} --margin 1"
    written = mep(f"project {name}{source} {job} --json").json["output"]
    mep(f"verify {written}{source} --scores {name}{source} {job}")
    return Path(written).read_text()


def lines_of(rows, template):
    return "".join(
        template(i + 1, row, y) + "\n"
        for i, (row, y) in enumerate(zip(rows, FOUR_LABELS, strict=True))
    )
