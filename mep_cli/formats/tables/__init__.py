"""What Arrow and text tables share: naming columns, and laying out those of an output."""
