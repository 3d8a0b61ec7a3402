"""Opens a job's files, and decides all that can be decided before a row is read."""
