"""Readers and writers of chunks, one file a format. Nothing here knows of margins."""
