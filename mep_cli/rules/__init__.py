"""What makes a dtype, shape, margin, mask or label valid. NumPy only."""
