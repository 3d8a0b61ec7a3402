"""One object for each layout. It folds a batch into plain rows, and unfolds the results."""
