"""Rectangular arrays of raw values: .npy, .npz and safetensors."""
