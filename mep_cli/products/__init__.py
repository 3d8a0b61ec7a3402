"""From embeddings and a class matrix to whole rows of scores, or to shortlists."""
