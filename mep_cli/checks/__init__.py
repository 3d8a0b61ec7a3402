"""Checks of results, in NumPy. They share no code with any solver."""
