"""Workloads, baselines and timing for `mep bench`."""
