"""The only code that touches paths and descriptors. It imports no NumPy."""
