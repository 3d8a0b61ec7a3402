"""From a chunk of checked rows to its results."""
