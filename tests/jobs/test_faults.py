"""Runs in which things go wrong. Inputs and older outputs must survive."""

import os
import resource
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from support.cases import digits_like, expected
from support.files import write_stream
from support.oracles import assert_same_bits
from support.processes import environment, shell, standing_in, start, wait_until

REST = "--labels y.npy --margin 0.3"


def contents():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


@pytest.fixture
def intact(mep):
    """A 12 MB job and an older output. Afterwards the folder must be exactly as it was."""
    scores, labels, _ = digits_like(3000, 1000)
    np.save("s.npy", scores)
    np.save("y.npy", labels)
    Path("out.npy").write_bytes(b"older")
    before = contents()
    yield
    assert contents() == before


def has_written(process):
    """Whether the process has put data in a file of this folder, named or not."""
    for link in Path(f"/proc/{process.pid}/fd").iterdir():
        try:
            target = os.readlink(link)
            if (
                target.startswith(os.getcwd())
                and not target.endswith("y.npy")
                and link.stat().st_size
            ):
                return True
        except OSError:
            continue
    return False


linux = pytest.mark.skipif(sys.platform != "linux", reason="needs /proc and /dev/full")


@linux
@pytest.mark.parametrize(
    ("number", "status"), [(signal.SIGINT, 130), (signal.SIGTERM, 143), (signal.SIGKILL, -9)]
)
def test_a_signal_while_the_input_stalls(number, status, intact):
    process = start(f"project - {REST} -o out.npy")
    process.stdin.write(Path("s.npy").read_bytes()[:9_000_000])
    process.stdin.flush()
    wait_until(lambda: has_written(process))
    process.send_signal(number)
    assert process.wait(60) == status
    assert process.stderr.read() == b""


def test_a_signal_removes_a_temporary_file_that_has_a_name(intact):
    script = "import os; vars(os).pop('O_TMPFILE', 0); from mep_cli.cli.main import main; main()"
    command = [sys.executable, "-c", script, *f"project - {REST} -o out.npy".split()]
    with subprocess.Popen(command, stdin=subprocess.PIPE, env=environment()) as process:
        process.stdin.write(Path("s.npy").read_bytes()[:1000])
        process.stdin.flush()
        wait_until(lambda: any(Path().glob(".*.mep-tmp")))
        process.terminate()
        assert process.wait(60) == 143


@pytest.mark.parametrize("kind", ["npy", "csv"])
def test_a_signal_while_the_output_stalls(kind, intact):
    process = start(f"project s.npy {REST} -o - --to {kind}")
    process.stdout.read(1000)
    process.send_signal(signal.SIGINT)
    assert process.wait(60) == 130


@pytest.mark.parametrize("output", ["out.npy", "new.parquet", "new.npz", "new.csv"])
@pytest.mark.parametrize("room", [5_000_000, 9_000_000])
def test_a_failed_write(output, room, intact, refused):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
    try:
        refused(f"project s.npy {REST} -o {output}", f"{output}: cannot be written", "with -o")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@linux
def test_a_full_disk(intact, refused):
    refused(f"project s.npy {REST} -o /dev/full", "No space left")
    assert shell(f"mep verify s.npy {REST} > /dev/full").returncode == 2


def test_an_input_cut_short(intact):
    done = shell(f"head -c 9000000 s.npy | mep project - {REST} -o out.npy")
    assert done.returncode == 2 and "cut short" in done.stderr


def test_an_unwritable_folder_is_found_before_the_work(intact):
    for folder in ("/proc", "missing"):
        process = start(f"project - {REST} -o {folder}/t.npy")
        process.stdin.write(Path("s.npy").read_bytes()[:1000])
        process.stdin.flush()
        assert process.wait(60) == 2
        assert b"cannot be written" in process.stderr.read()


@pytest.mark.parametrize(
    "kind", ["npy", "npz", "safetensors", "parquet", "arrow", "feather", "csv", "jsonl"]
)
def test_a_stream_that_fails_late_does_not_look_whole(kind, piped, sample, refused):
    np.save("row.npy", [[0, 1, 0, 0, 0]])
    np.savetxt("long.txt", np.ones(13))  # The fault shows only after the last row is written.
    command = f"project s.npy --labels long.txt --margin 1 --to {kind} -o -"
    Path("cut").write_bytes(piped(command, status=2))
    refused("verify cut --mask row.npy --margin 0", "cut: ")
    if kind == "arrow":
        with pytest.raises((pa.ArrowException, OSError)):
            pa.ipc.open_stream("cut").read_all()


def test_a_bad_value_in_the_last_chunk(refused):
    scores, labels, _ = digits_like(3000, 1000)
    scores[-1, 5] = np.nan
    np.save("s.npy", scores)
    write_stream("s.arrow", pa.table({"x": list(scores), "y": labels}), 1000)
    np.save("y.npy", labels)
    Path("out.parquet").write_bytes(b"older")
    before = contents()
    refused(f"project s.npy {REST} -o out.parquet", "row 2999, column 5")
    assert contents() == before
    piped = "mep project :x --labels :y --margin 1 < s.arrow | mep verify :x --labels :y --margin 1"
    assert shell(f"set +e; {piped}; echo ${{PIPESTATUS[@]}}").stdout == "2 2\n"


def test_two_runs_to_one_output(mep):
    scores, labels, mask = digits_like(3000, 1000)
    np.save("s.npy", scores)
    np.save("y.npy", labels)
    runs = [start(f"project s.npy --labels y.npy --margin {margin} -o t.npy") for margin in (1, 2)]
    assert [run.wait(120) for run in runs] == [0, 0]
    assert any(
        np.array_equal(np.load("t.npy"), expected(scores, mask, margin)) for margin in (1, 2)
    )
    assert sorted(os.listdir()) == ["s.npy", "t.npy", "y.npy"]


def test_an_input_is_never_the_output(sample, refused):
    os.symlink("s.npy", "soft.npy")
    os.link("y.npy", "hard.npy")
    before = contents()
    for command in ("s.npy -o soft.npy", "s.npy -o ./hard.npy"):
        refused(f"project {REST} {command}", "never overwritten")
    for command, mode, standard in (("- -o s.npy", "rb", 0), ("s.npy -o -", "ab", 1)):
        with open("s.npy", mode) as file, standing_in(file.fileno(), standard):
            refused(f"project {REST} {command}", "never overwritten")
    assert contents() == before


def test_permissions_and_links(sample, mep):
    def with_umask(umask, output):
        before = os.umask(umask)
        try:
            mep(f"project s.npy {REST} -o {output}")
        finally:
            os.umask(before)

    with_umask(0o027, "t.npy")
    assert Path("t.npy").stat().st_mode & 0o777 == 0o640
    os.symlink("t.npy", "link.npy")
    Path("t.npy").write_bytes(b"older")
    with_umask(0, "link.npy")
    assert Path("link.npy").is_symlink() and Path("t.npy").stat().st_mode & 0o777 == 0o640
    assert_same_bits(np.load("t.npy"), sample.targets)


def test_where_files_cannot_be_nameless(sample, mep, refused, monkeypatch):
    monkeypatch.setattr(os.path, "isdir", lambda path: False)  # As if there were no /proc.
    mep(f"project s.npy {REST} -o t.npy")
    assert sorted(os.listdir()) == ["m.npy", "s.npy", "t.npy", "y.npy"]
    np.savetxt("long.txt", np.ones(13))  # The fault shows only after the last row is written.
    refused("project s.npy --labels long.txt --margin 1 -o t.npy", "13")
    assert_same_bits(np.load("t.npy"), sample.targets)


@pytest.mark.slow
@linux
@pytest.mark.parametrize(
    ("producer", "words"),
    [
        ("write((1, 2**27 + 1))", "2^27"),
        ("write((1,) * 33)", "limit of 32"),
        ("out.write(b'\\x93NUMPY\\2\\0\\0\\0\\0\\x40')", "16 MB"),
        ("[out.write(b'1.5,' * 2**18) for _ in range(400)]", "256 MB"),
        ("write((10**12, 5)); out.write(bytes(99)); sys.exit()", "cut short"),
    ],
)
def test_limits_are_refused_at_once_under_caps(producer, words, sample):
    script = f"""
import sys, time, numpy as np
out = sys.stdout.buffer
def write(shape):
    header = {{"descr": "<f4", "fortran_order": False, "shape": shape}}
    np.lib.format.write_array_header_1_0(out, header)
{producer}
out.flush()
time.sleep(600)
"""
    np.save("row.npy", [[0, 1, 0, 0, 0]])

    source = subprocess.Popen(
        [sys.executable, "-c", script], stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
    )
    command = ["bash", "-c", "ulimit -d 1000000 -t 60; mep verify - --mask row.npy --margin 1"]
    options = {
        "capture_output": True,
        "text": True,
        "timeout": 300,
        "env": environment(OPENBLAS_NUM_THREADS="1"),
    }
    done = subprocess.run(command, stdin=source.stdout, **options)
    source.kill()
    source.wait()
    assert done.returncode == 2 and words in done.stderr, done.stderr


def test_a_parquet_stream_that_fails_early_is_not_taken_for_an_empty_shard(piped):
    np.save("s.npy", [[np.nan, 0]])
    assert piped("project s.npy --top 1 --margin 1 --to parquet -o -", status=2) == b"PAR1"
