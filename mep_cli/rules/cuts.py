"""When a head abstains. `fit` finds the cuts on held-out rows, and the head's file keeps them."""

import math

from mep_cli.rules.errors import MepError

# Lines of an accuracy that is proven, the least probability for it, and the share of the held-out
# rows that reach that. The accuracy falls from line to line.
AccuracyCuts = list[list[float]]
# Lines of a share of the held-out rows, and the score that they are below. Both rise.
ScoreCuts = list[list[float]]


def cut_for_accuracy(cuts: AccuracyCuts, accuracy: float) -> list[float] | None:
    """The line that answers most."""
    return next((line for line in reversed(cuts) if line[0] >= accuracy), None)


def least_probability(cuts: AccuracyCuts, accuracy: float, head: str) -> float:
    if line := cut_for_accuracy(cuts, accuracy):
        return line[1]
    best = "none"
    if cuts and (proven := math.floor(cuts[0][0] * 1000) / 1000):
        best = f"{proven:g}, for {cuts[0][2]:.0%} of the rows"
    raise MepError(
        f"{head}: its held-out rows do not show an accuracy of {accuracy:g} with 95% confidence. "
        f"The best that they show is {best}. Lower --accuracy, or fit on more rows."
    )


def least_score(cuts: ScoreCuts, share: float, head: str) -> float:
    if fitting := [score for own, score in cuts if own <= share]:
        return fitting[-1]
    raise MepError(
        f"{head}: had too few held-out rows to find the lowest {share:g} of them. Give --unknown "
        f"{math.ceil(cuts[0][0] * 10_000) / 10_000:g} or more, or fit on more rows."
    )
