"""Folders of shards: pairing them, running them here or on Dask, and their record."""
