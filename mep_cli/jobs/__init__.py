"""Streaming: align the sources, overlap reading, computing and writing, and run shards."""
