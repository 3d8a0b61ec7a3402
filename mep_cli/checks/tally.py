"""How often each class is a label, is predicted, and is both. F1 follows, as in scikit-learn."""

from collections import Counter
from dataclasses import dataclass, field

import numpy as np

Label = int | str


@dataclass
class Tally:
    counts: np.ndarray = field(default_factory=lambda: np.zeros((3, 0), np.int64))
    unseen: Counter[Label] = field(default_factory=Counter)  # The labels that have no class.
    # How often a class was taken for another, and how often such a label was.
    mistakes: Counter[tuple[int, int]] = field(default_factory=Counter)
    unseen_mistakes: Counter[tuple[Label, int]] = field(default_factory=Counter)

    def widen(self, classes: int) -> None:
        if (lacking := classes - self.counts.shape[1]) > 0:
            self.counts = np.pad(self.counts, ((0, 0), (0, lacking)))

    def add(self, labels: np.ndarray, predicted: np.ndarray, right: np.ndarray) -> None:
        for counts, classes in enumerate((labels, predicted, right)):
            self.widen(len(own := np.bincount(classes)))
            self.counts[counts, : len(own)] += own

    def add_mistakes(self, labels: np.ndarray, predicted: np.ndarray) -> None:
        pairs, counts = np.unique(labels.astype(np.int64) << 32 | predicted, return_counts=True)
        keys = zip((pairs >> 32).tolist(), (pairs & (2**32 - 1)).tolist(), strict=True)
        self.mistakes.update(dict(zip(keys, counts.tolist(), strict=True)))

    def merge(self, other: "Tally") -> None:
        self.widen(classes := other.counts.shape[1])
        self.counts[:, :classes] += other.counts
        self.unseen.update(other.unseen)
        self.mistakes.update(other.mistakes)
        self.unseen_mistakes.update(other.unseen_mistakes)

    @np.errstate(all="ignore")
    def by_class(self) -> dict[str, np.ndarray]:
        """The unseen labels come last. A share of no rows is NaN."""
        unseen = np.outer([1, 0, 0], np.array(list(self.unseen.values()), np.int64))
        rows, predicted, right = np.hstack([self.counts, unseen])
        shares = {"precision": right / predicted, "recall": right / rows}
        return {"rows": rows, **shares, "f1": 2 * right / (rows + predicted)}

    def taken_for(self) -> np.ndarray:
        """For each line of `by_class`: the commonest wrong answer, the first of equals, or -1."""
        lines = {label: at for at, label in enumerate(self.unseen, self.counts.shape[1])}
        pairs = {(lines[label], other): n for (label, other), n in self.unseen_mistakes.items()}
        found = np.full(self.counts.shape[1] + len(lines), -1)
        ranked = sorted((self.mistakes | Counter(pairs)).items(), key=lambda p: (p[1], -p[0][1]))
        for (line, other), _ in ranked:
            found[line] = other
        return found

    @property
    def micro_f1(self) -> float:
        rows, predicted, right = self.counts.sum(axis=1)
        return float(2 * right / ((rows + predicted + self.unseen.total()) or 1))
