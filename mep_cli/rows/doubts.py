"""What the plan has to leave open, and the labels may settle before the output is committed."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from mep_cli.rules.errors import MepError
from mep_cli.rules.frozen import frozen
from mep_cli.rules.marks import Terms
from mep_cli.rules.spelling import Spelling


def names_or_positions(scores: str, number: int, named: str, spelling: Spelling) -> MepError:
    """For a number that is in the name of one column, and may be the position of another."""
    names, positions = (spelling.option("labels_are", said) for said in ("names", "positions"))
    return MepError(
        f"{scores}: cannot tell whether {number} means the column {named!r} or a position from 0. "
        f"Add {names} or {positions}."
    )


@frozen
class Questions:
    scores: str  # Their name, for messages.
    columns: tuple[str, ...]
    labels: Terms
    # If columns that nobody named may not all be classes: the error, from a reason.
    if_unproven: Callable[[str], MepError] | None = None
    can_tell: bool = False  # Whether the labels can prove that they are.
    numbers: Sequence[int] = ()  # Those in the columns' names, if labels may mean them.
    may_be_signs: bool = False  # Whether -1 may be the first of two classes.

    def check_start(self) -> None:
        """Refuses at once what no label can settle."""
        if self.if_unproven and not self.can_tell:
            raise self.if_unproven("nothing shows that they all belong")


class Doubts:
    """Watches the labels for the answers. One serves all the shards of a dataset."""

    def __init__(self, questions: Questions) -> None:
        self._open = questions
        self._used: set[int] = set()  # The labels that are numbers, or the positions of names.
        self._has_rows = False

    @property
    def need_labels(self) -> bool:
        left = self._open
        return bool((left.if_unproven and left.can_tell) or left.numbers or left.may_be_signs)

    def see(self, labels: np.ndarray, are_names: bool, may_be_signs: bool) -> None:
        """`may_be_signs` says that the rows have two classes, and one label each."""
        self._has_rows, left = True, self._open
        self._used.update(np.unique(labels).tolist())
        used, classes = {label for label in self._used if label >= 0}, len(left.columns)
        is_proven = len(used) == classes if are_names else used >= {0, classes - 1}
        self._open = replace(
            left,
            if_unproven=None if is_proven else left.if_unproven,
            numbers=left.numbers if not are_names and used <= set(left.numbers) else (),
            may_be_signs=left.may_be_signs and may_be_signs and not are_names and used <= {1},
        )

    def check_end(self) -> None:
        left, keys = self._open, self._open.columns
        left.check_start()
        if left.if_unproven and self._has_rows:
            unused = next(at for at in (len(keys) - 1, *range(len(keys))) if at not in self._used)
            raise left.if_unproven(f"no label is that of {keys[unused]!r}")
        for position, number in enumerate(left.numbers):
            if number != position and number in self._used:
                raise names_or_positions(left.scores, number, keys[position], left.labels.spelling)
        if left.may_be_signs and -1 in self._used:
            raise MepError(
                f"{left.labels.name}: has only -1 and +1, so -1 may be the first of the two "
                "classes. If it is, store it as 0. If it means no label, add "
                f"{left.labels.spelling.option('ignore_label', -1)}."
            )
