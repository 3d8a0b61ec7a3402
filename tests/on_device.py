"""Runs the contract, derivative and PyTorch tests and the benchmark on one device:

python tests/on_device.py gpu
"""

import argparse
import subprocess
import sys
from pathlib import Path

TESTS = [
    "heads/test_fit.py::test_products_on_a_device_of_jax",
    "jobs/test_retrieval.py::test_none_is_its_own_positive_in_a_shortlist",
    "jobs/test_retrieval.py::test_shortlists_give_what_whole_rows_give",
    "kernels/test_contract.py",
    "kernels/test_cuda.py",
    "kernels/test_limits.py",
    "jax_functions/test_derivatives.py",
    "jax_functions/test_linear_loss.py",
    "pytorch",
]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("device", help="cpu, gpu or tpu, or as in gpu:1")
    device = f"--device={parser.parse_args().device}"
    # From this folder, the installed package is the one that is found.
    commands = [["pytest", "-q", "-rs", "--release", *TESTS], ["mep_cli", "bench", "--suite"]]
    runs = [
        subprocess.run([sys.executable, "-m", *command, device], cwd=Path(__file__).parent)
        for command in commands
    ]
    sys.exit(any(run.returncode for run in runs))


if __name__ == "__main__":
    main()
