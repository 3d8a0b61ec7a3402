""".npy, .npz and safetensors."""

import io
import json
import pickle
import zipfile
from pathlib import Path

import ml_dtypes
import numpy as np
import pyarrow as pa
import pytest
import safetensors
import safetensors.numpy
from support.cases import digits_like, expected
from support.files import READERS, write_stream
from support.oracles import assert_same_bits
from support.processes import piped_in

PROJECT = "project bad --labels y.npy --margin 0.3 -o t.npy"


def npy(header, data=b"", version=1):
    text = header.encode() + b"\n"
    length = len(text).to_bytes(2 if version == 1 else 4, "little")
    return b"\x93NUMPY" + bytes([version, 0]) + length + text + data


def header(shape, descr="<f8"):
    return f"{{'descr': '{descr}', 'fortran_order': False, 'shape': {shape}}}"


def test_headers_and_byte_orders(sample, projected):
    for version in (1, 2, 3):
        with open("in.npy", "wb") as file:
            np.lib.format.write_array(file, sample.scores.astype(">f8"), (version, 0))
        assert_same_bits(projected("in.npy"), sample.targets)
    for text in (header("(12L, 5L)"), header((12, 5)) + " " * 100_000):
        Path("in.npy").write_bytes(npy(text, sample.scores.tobytes(), version=2))
        assert_same_bits(projected("in.npy"), sample.targets)


def check_fortran_order(mep, save, kind, shape, chunk_rows):
    scores, _, mask = (
        a.reshape(*shape[:-1], -1) for a in digits_like(np.prod(shape[:-1]), shape[-1], "f8")
    )
    for name, array in (("s", scores), ("m", mask)):
        save(name, np.asfortranarray(array))
    mep(f"project s.{kind} --mask m.{kind} --margin 0.3 -o t.npy --chunk-rows {chunk_rows}")
    assert_same_bits(np.load("t.npy"), expected(scores, mask))


@pytest.mark.parametrize("shape", [(12, 5), (3000, 7), (40, 3, 5), (9, 2, 4, 5)])
@pytest.mark.parametrize("kind", ["npy", "npz"])
def test_fortran_order(kind, shape, mep):
    check_fortran_order(mep, np.save if kind == "npy" else np.savez_compressed, kind, shape, 11)


@pytest.mark.parametrize(
    ("kind", "shape"), [("npy", (13_000, 500)), ("npz", (1300, 5000)), ("npy", (650, 4, 5, 500))]
)
@pytest.mark.slow(kind="npz")
def test_fortran_order_in_several_slabs(kind, shape, mep):
    """A slab has 48 MB. Long columns are read one by one, and short ones many at a time."""
    check_fortran_order(mep, np.save if kind == "npy" else np.savez, kind, shape, 111)


@pytest.mark.parametrize("fault", ["cut short", "more data", "several arrays"])
@pytest.mark.parametrize("order", ["C", "F"])
def test_the_end_of_a_pipe_is_checked(order, fault, sample, refused):
    np.save("s.npy", np.asarray(sample.scores, order=order))
    data = Path("s.npy").read_bytes()
    data = {"cut short": data[:-1], "more data": data + b"x", "several arrays": data * 2}[fault]
    with piped_in(data) as descriptor:
        refused(f"project /dev/fd/{descriptor} --labels y.npy --margin 0.3 -o t.npy", fault)


@pytest.mark.parametrize("suffix", ["npy", "npz", "safetensors"])
@pytest.mark.parametrize("kind", [pa.list_(pa.float64()), pa.list_(pa.float64(), 2)], ids=str)
def test_a_null_row_becomes_nan(kind, suffix, mep):
    write_stream("in.arrows", pa.table({"x": pa.array([None, [2, 0], None, [0, 2]], kind)}))
    mep(f"project in.arrows --top 1 --margin 1 --on-invalid keep -o t.{suffix}")
    nan = [np.nan] * 2
    np.testing.assert_array_equal(READERS[suffix](f"t.{suffix}"), [nan, [2, 0], nan, [0, 2]])


def test_bfloat16_as_numpy_saves_it(mep, sample):
    scores = sample.scores.astype(ml_dtypes.bfloat16)
    np.save("s.npy", scores)
    assert "read as bfloat16" in mep("project s.npy --mask m.npy --margin 0.3").err
    assert np.load("s.mep.npy").dtype == "V2"
    assert_same_bits(np.load("s.mep.npy").view(scores.dtype), expected(scores, sample.mask))


@pytest.mark.parametrize("name", ["S.NPY", "s.csv", "s.parquet", "scores", "a:b[1].npy"])
def test_the_content_decides(name, sample, projected):
    Path(name).write_bytes(Path("s.npy").read_bytes())
    assert_same_bits(projected(name), sample.targets)


def zipped(**members):
    data = io.BytesIO()
    with zipfile.ZipFile(data, "w") as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return data.getvalue()


def tensors(data, **entries):
    text = json.dumps(entries).encode()
    return len(text).to_bytes(8, "little") + text + data


WHOLE = npy(header((12, 5)), bytes(480))
TENSOR = {"dtype": "F64", "shape": [12, 5], "data_offsets": [0, 480]}
REFUSED = {
    "several arrays": WHOLE * 2,
    "more data": WHOLE + b"x",
    "cut short": WHOLE[:-1],
    "holds 480 of the 4,000,000,000,000 bytes": npy(header((10**11, 5)), bytes(480)),
    "damaged": WHOLE[:20],
    "impossible shape": npy(header((10**18, 0))),
    "33 axes": npy(header((1,) * 33), bytes(8)),
    "16 MB": b"\x93NUMPY\2\0\xff\xff\xff\x7f",
    "object array": npy(header((12,), "|O"), pickle.dumps([1])),
    "complex": npy(header((12, 5), "<c8"), bytes(480)),
    "single number": npy(header(()), bytes(8)),
    "swapped": npy(header((12, 5), "|b1"), bytes(60)),
    "is a pickle": pickle.dumps(np.zeros(3)),
    "torch.save": zipped(**{"archive/data.pkl": b"x"}),
    "no .npy array": zipped(**{"sheet.xml": b"x"}),
    "which of 'a', 'b'": zipped(**{"a.npy": WHOLE, "b.npy": WHOLE}),
    "bad:a: is cut short": zipped(**{"a.npy": WHOLE[:-8]}),
    "CRC": zipped(**{"a.npy": WHOLE}).replace(bytes(480), b"\1" * 480),
    "lz4cat": b"\x04\x22\x4d\x18",
    "is empty": b"",
    "no format": bytes(range(256)),
    "holds 479": tensors(bytes(479), x=TENSOR),
    "header is damaged": tensors(bytes(480), x=TENSOR, y=TENSOR),
    "F8_E8M0": tensors(bytes(480), x=TENSOR | {"dtype": "F8_E8M0"}),
    "over the limit of 16 MB": (2**30).to_bytes(8, "little") + b"{",
}


@pytest.mark.parametrize("words", REFUSED)
def test_refusals(words, sample, refused):
    Path("bad").write_bytes(REFUSED[words])
    refused(PROJECT, "bad", words)
    refused("verify bad --labels y.npy --margin 0.3", words)


@pytest.mark.parametrize("kind", ["npz", "safetensors"])
def test_a_container_keeps_its_other_arrays(kind, mep, refused, sample):
    arrays = {"logits": sample.scores, "label": sample.labels.astype(np.int8)}
    np.savez_compressed("in", **arrays)
    safetensors.numpy.save_file(arrays, "in.safetensors", {"by": "me"})
    load = np.load if kind == "npz" else safetensors.numpy.load_file
    mep(f"project in.{kind} --labels :label --margin 0.3")
    mep(f"project in.{kind}:logits --labels :label --margin 0.3 -o both.{kind}:target")
    for name in arrays:
        job = f"project in.{kind} --labels :label --margin 0.3 -o t.{kind}:{name}"
        refused(job, f"already has an array {name!r}")
    wanted = {
        f"in.mep.{kind}": arrays | {"logits": sample.targets},
        f"both.{kind}": arrays | {"target": sample.targets},
    }
    for path, contents in wanted.items():
        np.testing.assert_equal(dict(load(path)), contents)


def test_safetensors_bfloat16_and_metadata(mep, sample):
    scores = sample.scores.astype(ml_dtypes.bfloat16)
    safetensors.numpy.save_file({"x": scores}, "in.safetensors", {"by": "me"})
    mep("project in.safetensors --mask m.npy --margin 0.3 --norm l1")
    with safetensors.safe_open("in.mep.safetensors", "np") as file:
        assert_same_bits(file.get_tensor("x"), expected(scores, sample.mask, norm="l1"))
        stated = {"by": "me", "mep.margin": "0.3", "mep.norm": "l1", "mep.dtype": "bfloat16"}
        assert stated.items() < file.metadata().items() and file.metadata()["mep.version"]


@pytest.mark.parametrize("rows", [2048 - 1, 3072, 7001])
def test_a_large_output_whose_header_is_written_last(rows, mep):
    """Past 8 MiB a file is written in whole pieces of 4 MiB, and then its end."""
    scores = np.float32(np.arange(rows * 1024).reshape(rows, 1024))
    table = pa.table({"x": pa.FixedSizeListArray.from_arrays(scores.ravel(), 1024)})
    with pa.ipc.new_stream("x.arrows", table.schema) as writer:
        writer.write_table(table, max_chunksize=300)
    mep("project x.arrows --positive-columns 1023 --margin 1 -o t.npy")
    np.testing.assert_array_equal(np.load("t.npy"), scores)
