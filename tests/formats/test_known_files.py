"""A file that cannot be projected is called what it is, before it takes memory."""

import io
import tracemalloc
import zipfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq
import pytest
import scipy.io
import scipy.sparse
from support.cases import FOUR_ROWS
from support.files import save_table, write_stream

JOB = "--top 1 --margin 1"


@pytest.mark.parametrize("layout", ["csr", "coo"])
def test_a_sparse_matrix(layout, refused):
    scipy.sparse.save_npz("in.npz", scipy.sparse.csr_array(FOUR_ROWS).asformat(layout))
    refused(f"project in.npz {JOB}", "sparse matrix", "toarray()")
    refused(f"project in.npz:data {JOB}", "sparse matrix")


def test_files_of_other_programs(refused):
    scipy.io.savemat("in.mat", {"x": FOUR_ROWS})
    refused(f"project in.mat {JOB}", "MATLAB")
    Path("in.parquet").write_text(
        "version https://git-lfs.github.com/spec/v1\noid sha256:ab\nsize 9\n"
    )
    refused(f"project in.parquet {JOB}", "git lfs pull")
    with zipfile.ZipFile("in.xlsx", "w") as workbook:
        workbook.writestr("xl/workbook.xml", "")
    refused(f"project in.xlsx {JOB}", "Excel")


def write_table(suffix, table):
    if suffix == "csv":
        table.to_pandas().to_csv("in.csv", index=False)
    elif suffix == "arrows":
        write_stream("in.arrows", table)
    else:
        (pq.write_table if suffix == "parquet" else pa.feather.write_feather)(table, f"in.{suffix}")


@pytest.mark.parametrize("suffix", ["feather", "arrows"])
@pytest.mark.slow
def test_a_row_past_the_limit_is_refused(suffix, refused):
    row = pa.ListArray.from_arrays([0, 2**27 + 1], np.zeros(2**27 + 1, np.float16))
    write_table(suffix, pa.table({"id": [{"a": [1]}], "x": row}))
    refused(f"project in.{suffix}:x {JOB}", "134,217,729 classes")


def test_parquet_is_refused_for_a_row_that_its_footer_shows(refused):
    """Only the footer's count of values is raised, since pyarrow needs 3 GB to write such a row."""
    save_table("in.parquet", id=[{"a": [1]}], x=[[0.0] * 1000])
    data = Path("in.parquet").read_bytes()
    start = len(data) - 8 - int.from_bytes(data[-8:-4], "little")
    # In Thrift, these are 1000 and 2^27 + 1.
    footer = data[start:-8].replace(b"\x16\xd0\x0f", b"\x16\x82\x80\x80\x80\x01", 1)
    end = len(footer).to_bytes(4, "little") + b"PAR1"
    Path("in.parquet").write_bytes(data[:start] + footer + end)
    refused(f"project in.parquet:x {JOB}", "134,217,729 classes")


def test_bzip2_in_an_npz_is_unpacked_a_little_at_a_time(refused):
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(
        header, {"descr": "<f4", "fortran_order": False, "shape": (1, 2**28)}
    )
    with zipfile.ZipFile("in.npz", "w", zipfile.ZIP_BZIP2) as archive:
        archive.writestr("x.npy", header.getvalue() + bytes(2**26))
    tracemalloc.start()
    refused(f"project in.npz {JOB}", "cut short")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2**25


@pytest.mark.parametrize("suffix", ["parquet", "feather", "arrows", "csv"])
def test_a_header_past_the_limit(suffix, refused):
    table = pa.table({"a": [0.5], "b": [0.25], "n" * 50_000: ["x"]})
    write_table(suffix, table)
    assert len(refused(f"project in.{suffix}:absent {JOB}", "no column")) < 3000
    write_table(suffix, table.rename_columns(["a", "b", "n" * 2**24]))
    refused(f"project in.{suffix} {JOB}", "limit of 16 MB")


def test_a_file_of_invalid_rows_gets_a_warning(mep):
    save_table("in.parquet", x=[[np.nan, 1.0]] * 3)
    for command in (
        "project in.parquet --on-invalid keep",
        "verify in.mep.parquet --on-invalid keep",
        "stats in.parquet",
    ):
        assert "every row is invalid" in mep(f"{command} {JOB} -q").err
