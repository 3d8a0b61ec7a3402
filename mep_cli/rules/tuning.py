"""The strengths of `tune`."""

# Of each step. The first are gentle, for corpora that need little.
PENALTIES = 8, 4, 2, 2, 2, 2, 2, 2
