"""The CUDA kernels against the CPU's, through their C entry points.

With --device gpu they run there. Otherwise their source is compiled for emulated_cuda/.
"""

import subprocess
from pathlib import Path

import numpy as np
import pytest
from support.cases import hard_rows, padded_labels
from support.oracles import DTYPES, assert_same_bits, precision, rounded_up

from mep_cli.kernels.native import c_entry, loader
from mep_cli.kernels.signature import LEVELS, LOSSES

pytestmark = pytest.mark.slow
GUARD = 64  # Bytes on each side of an array, which nothing may write to.


class Host:
    def __init__(self, place):
        self.place = place

    def put(self, data):
        return data, data.ctypes.data

    def get(self, held):
        return held


class Gpu:
    def __init__(self, name):
        import torch

        self._torch, self._name = torch, name
        self.place = c_entry.OnGpu(torch.device(name).index or 0, 0)

    def put(self, data):
        tensor = self._torch.from_numpy(data).to(self._name)
        return tensor, tensor.data_ptr()

    def get(self, held):
        return held.cpu().numpy()


@pytest.fixture(scope="module")
def gpu(request, root, tmp_path_factory):
    if request.config.getoption("--device").startswith("gpu"):
        yield Gpu(request.getfixturevalue("torch_device"))
        return
    source, built = root / "mep_cli/kernels/native/cpp/cuda", tmp_path_factory.mktemp("cuda") / "a"
    options = "-std=c++17 -O1 -shared -fPIC -pthread -ffp-contract=off -fno-strict-aliasing"
    # A misaligned access is an error on a GPU.
    checks = "-fsanitize=undefined -fsanitize-undefined-trap-on-error"
    headers = f"-I{Path(__file__).with_name('emulated_cuda')}"
    files = ["-xc++", source / "kernels.cu", source / "c_entry.cc", "-o", built]
    subprocess.run(["c++", *options.split(), *checks.split(), headers, *files], check=True)
    handle = loader.open_cuda(built)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(loader, "require_cuda", lambda _: handle)
        yield Host(c_entry.OnGpu(0, 0))


def run(memory, inputs, norm, offsets):
    """All results. `offsets` moves the arrays that it names off alignment, by so many items."""
    scores, margin = inputs["scores"], inputs["margin"]
    count = len(scores)
    outputs = {
        "status": np.full((count, 1), 9, np.uint8),
        "targets": np.full_like(scores, 99),
        "levels": np.full((count, len(LEVELS)), 99, margin.dtype),
        "losses": np.full((count, len(LOSSES)), 99, margin.dtype),
        "gradients": np.full(scores.shape, 99, margin.dtype),
    }
    weights = np.linspace(1, 2, count, dtype=margin.dtype)[:, None]
    held, starts, at = {}, {}, {}
    for name, array in {**inputs, **outputs, "weights": weights}.items():
        starts[name] = GUARD + array.itemsize * int(offsets.get(name, 0))
        data = np.pad(
            np.frombuffer(array.tobytes(), np.uint8),
            (starts[name], GUARD),
            "constant",
            constant_values=255,
        )
        held[name], address = memory.put(data)
        at[name] = address + starts[name]

    call = c_entry.CallStruct(
        scores.dtype,
        norm,
        **{"mask": c_entry.ABSENT, "labels": c_entry.ABSENT, "where": c_entry.ABSENT}
        | {name: (at[name], *array.shape) for name, array in inputs.items()}
        | {name: at[name] for name in ("status", "targets", "levels", "losses")},
    )
    c_entry.solve(call, memory.place)
    c_entry.gradient(call, memory.place, (at["weights"], count, 1), at["gradients"])
    for name, array in outputs.items():
        before, data, after = np.split(memory.get(held[name]), [starts[name], -GUARD])
        assert (before == 255).all() and (after == 255).all()
        outputs[name] = data.view(array.dtype).reshape(array.shape)
    return outputs


def assert_like_the_cpu(gpu, inputs, norm, **offsets):
    found, right = run(gpu, inputs, norm, offsets), run(Host(c_entry.OnCpu(1)), inputs, norm, {})
    np.testing.assert_array_equal(found["status"], right["status"])
    assert_same_bits(found["targets"], right["targets"])
    np.testing.assert_array_equal(found["levels"], right["levels"])
    # These are sums in another order. Where they overflow or underflow, the order decides.
    size = np.nan_to_num(np.abs(right["levels"][:, 3:]), posinf=0).max(axis=1)
    rows = ~((size > 1e15) | ((size < 1e-9) & (inputs["margin"][:, 0] < 1e-9)))
    for name in ("losses", "gradients"):
        tolerance = 1e-6 * np.fmax(size[rows, None], 10) if norm == "l2" else 1e-5
        is_close = np.isclose(found[name][rows], right[name][rows], 1e-4, tolerance, equal_nan=True)
        assert is_close.all(), (name, np.flatnonzero(rows)[~is_close.all(axis=1)])


@pytest.mark.parametrize("norm", ["l2", "l1"])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("n", [1, 3, 10, 67, 300, 1000, 2049, 20_001])
@pytest.mark.release(dtype="float16 float64", n="1000 2049 20001")
def test_hard_rows(gpu, n, dtype, norm):
    scores, mask = hard_rows(n, dtype)
    if n > 1000 and isinstance(gpu, Host):  # Emulating is slow, so the dtypes share the rows.
        scores, mask = (each[DTYPES.index(dtype) :: 4] for each in (scores, mask))
    rng = np.random.default_rng(n)
    where = rng.random(scores.shape) < 0.9
    margins = [rounded_up(margin, dtype) for margin in rng.choice([0, 0.3, 7], len(scores))]
    inputs = {"scores": scores, "margin": np.array(margins, precision(dtype))[:, None]}
    assert_like_the_cpu(gpu, inputs | {"mask": mask}, norm)
    inputs["scores"] = np.where(where, scores, np.array(np.nan, dtype))
    labels = padded_labels(mask)[:, :20].astype(np.int32)
    assert_like_the_cpu(gpu, inputs | {"labels": labels, "where": where}, norm)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("seed", range(12))
def test_any_layout_and_invalid_rows(gpu, seed, dtype):
    rng = np.random.default_rng(seed)
    count, n = int(rng.integers(1, 40)), int(2 ** rng.uniform(1, 13))
    scores = rng.standard_normal((count, n)).astype(dtype)
    for value in (np.nan, np.inf, -np.inf):
        scores[rng.random(scores.shape) < 0.1 / n] = value

    def rows():
        return count if rng.random() < 0.6 else 1

    inputs = {
        "scores": scores,
        "margin": rng.choice([0.5, 2, np.nan], (rows(), 1), p=[0.5, 0.45, 0.05]).astype(
            precision(dtype)
        ),
    }
    if seed % 2:  # With repeats, padding and, seldom, one that is too large.
        inputs["labels"] = rng.integers(-1, n + 1, (rows(), rng.integers(1, 5)), np.int32)
    else:  # Any byte but 0 is true.
        shape = (rows(), n)
        inputs["mask"] = (rng.random(shape) < 3 / n) * rng.integers(1, 256, shape, np.uint8)
    if seed % 3:
        inputs["where"] = rng.random((rows(), n)) < 0.8
    offsets = {
        name: rng.integers(4) for name in ("scores", "targets", "gradients", "mask", "where")
    }
    for norm in ("l2", "l1"):
        assert_like_the_cpu(gpu, inputs, norm, **offsets)
