"""What an input's layout leaves open, and its labels may settle before the output is committed."""

import numpy as np

from mep_cli.files.columns import Columns
from mep_cli.rows.inputs import Inputs
from mep_cli.rows.pairs import order_by_name
from mep_cli.rules.errors import MepError
from mep_cli.rules.spelling import listed


def names_or_positions(inputs: Inputs, number: int, named: str) -> MepError:
    """For a number that is in the name of one column, and may be the position of another."""
    option = inputs.spelling.option
    return MepError(
        f"{inputs.first.name}: cannot tell whether {number} means the column {named!r} or a "
        f"position from 0. Add {option('labels_are', 'names')} or "
        f"{option('labels_are', 'positions')}."
    )


def _is_counted(inputs: Inputs) -> bool:
    """Whether another input shows how many columns the scores or the embeddings have."""
    if inputs.matrix:
        return not inputs.of_classes.is_unproven
    by_entry = (use for use in inputs.sides if inputs.extents[use] == "entry")
    uses = (use for use in by_entry if use not in ("targets", "target_ids"))
    has_as_many = any(not inputs.sides[use].if_unproven for use in uses)
    return has_as_many or bool(inputs.class_ids or inputs.sources.groups)


class Doubts:
    """One serves all the shards of a dataset.

    - Whether columns that nobody named are all classes.
    - Whether labels are positions, or the numbers in the columns' names.
    - Whether -1 is no label, or the first of two classes.
    """

    def __init__(self, inputs: Inputs) -> None:
        self._inputs, sources = inputs, inputs.sources
        self._used: set[int] = set()  # The labels that are numbers, or the positions of names.
        self._are_names = self._has_rows = False
        self._if_unproven = None if _is_counted(inputs) else inputs.first.if_unproven
        has_labels = "labels" in inputs.sides and not (sources.ids or sources.are_vectors)
        has_numbers = has_labels and not inputs.class_ids
        self._can_tell = has_numbers and not inputs.matrix
        is_settled = not has_numbers or sources.labels_are or inputs.numbers_name_classes
        self._numbers = [] if is_settled else inputs.class_numbers
        is_said = -1 in (sources.ignore_label or ()) or sources.labels_are == "names"
        may_be_two = inputs.is_long or inputs.shape[-1] in (None, 2)
        self._may_be_signs = has_labels and may_be_two and not is_said

    @property
    def need_labels(self) -> bool:
        return bool((self._if_unproven and self._can_tell) or self._numbers or self._may_be_signs)

    def see(self, labels: np.ndarray, are_names: bool, may_be_signs: bool) -> None:
        """`may_be_signs` says that the rows have two classes, and one label each."""
        self._has_rows, self._are_names = True, are_names
        self._used.update(np.unique(labels).tolist())
        used, classes = {label for label in self._used if label >= 0}, len(self._inputs.first.keys)
        if len(used) == classes if are_names else used >= {0, classes - 1}:
            self._if_unproven = None
        if are_names or not used <= set(self._numbers):
            self._numbers = []
        self._may_be_signs &= may_be_signs and not are_names and used <= {1}

    def check_start(self) -> None:
        """Refuses at once what no label can settle."""
        if self._if_unproven and not self._can_tell:
            raise self._if_unproven("nothing shows that they all belong")

    def check_end(self) -> None:
        inputs, keys = self._inputs, self._inputs.first.keys
        if self._if_unproven and self._has_rows:
            unused = next(at for at in (len(keys) - 1, *range(len(keys))) if at not in self._used)
            raise self._if_unproven(f"no label is that of {keys[unused]!r}")
        for position, number in enumerate(self._numbers):
            if number != position and number in self._used:
                raise names_or_positions(inputs, number, keys[position])
        if self._may_be_signs and -1 in self._used:
            raise MepError(
                f"{inputs.sides['labels'].name}: has only -1 and +1, so -1 may be the first of the "
                "two classes. If it is, store it as 0. If it means no label, add "
                f"{inputs.spelling.option('ignore_label', -1)}."
            )


def must_match(inputs: Inputs) -> bool:
    """Whether the other shards of its dataset have to be compared with this one."""
    return bool(inputs.class_names) and not inputs.sources.first.is_listed


def unlike(first: Columns, inputs: Inputs) -> MepError | None:
    """Of a shard and the first one. The order of the columns matters only to positions."""
    ours = inputs.first
    if (ours.file.is_table and not ours.file.has_header) or ours.keys == first.keys:
        return None
    if only_one := sorted(set(ours.keys) ^ set(first.keys)):
        return MepError(
            f"{ours.file.name}: has other score columns than {first.file.name}: only one of them "
            f"has {' or '.join(map(repr, only_one[:4]))}. Give them the same names, or list the "
            "classes after a colon, as FILE:a,b,c."
        )
    by_entry = (
        inputs.sides[use]
        for use in inputs.sides
        if inputs.extents[use] == "entry" and use != "targets"
    )
    has_nameless = any(not order_by_name(ours.keys, other.keys) for other in by_entry)
    goes_by_position = has_nameless and not inputs.sources.hints.pair_by_position
    if not (inputs.counts_positions or inputs.class_ids or goes_by_position):
        return None
    return MepError(
        f"{ours.file.name}: has its score columns in another order than {first.file.name}, so a "
        "position would mean another class. List them in the order that the positions count, as "
        f"FILE:a,b,c. The first shard has {listed(first.keys)}."
    )
