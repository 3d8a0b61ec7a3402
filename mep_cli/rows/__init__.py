"""Reading in step, marks, chunks, solving and judging, all on plain rows."""
