"""Checks that ragged lists are as long in a side input as in the scores. Shapes cannot tell."""

from dataclasses import dataclass

from mep_cli.formats.blocks import Block
from mep_cli.rules.errors import MepError


@dataclass(frozen=True)
class Lengths:
    scores: Block
    name: str
    first_row: int

    def check_lists(self, side: Block, name: str, by_entry: bool) -> None:
        """Down to the rows themselves if `by_entry`, and else down to the lists of rows."""
        axes = self.scores.axes if by_entry else self.scores.axes[:-1]
        for depth, (ours, theirs) in enumerate(zip(axes, side.axes, strict=False), 1):
            are_rows = depth == len(self.scores.axes)
            if isinstance(ours.sizes, int) and isinstance(theirs.sizes, int):
                continue  # Their shapes were compared.
            differ = (
                ours.differ_from(theirs.lengths) if are_rows else ours.lengths != theirs.lengths
            )
            if differ.any():
                at = int(differ.argmax())
                if are_rows:
                    place = f"row {self.first_row + at}"
                else:
                    place = f"a list after row {self.first_row}"
                raise MepError(
                    f"{name}: {place} has {theirs.lengths[at]} entries, but that of "
                    f"{self.name} has {ours.lengths[at]}. Give both the same shape."
                )

    def check_width(self, width: int, name: str) -> None:
        """For an input that has a value for each column."""
        rows = self.scores.axes[-1]
        differ = rows.differ_from(width)
        if differ.any():
            at = int(differ.argmax())
            raise MepError(
                f"{name}: has {width} entries, but row {self.first_row + at} of {self.name} "
                f"has {rows.lengths[at]}. Give both the same length."
            )
