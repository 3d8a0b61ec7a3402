"""Readers and writers of blocks, for every format. Nothing here knows of margins."""
