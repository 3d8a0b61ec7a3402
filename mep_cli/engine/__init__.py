"""Which kernel solves a command's rows, and on which device."""
