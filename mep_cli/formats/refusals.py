"""Files that mep knows by their first bytes and does not read, with what to do about each."""

import re

from mep_cli.rules.errors import MepError
from mep_cli.storage.reader import ByteReader

PICKLE_ADVICE = (
    "is a pickle or a torch.save file, which mep never loads, since that can run code. "
    "Load it in Python and save the array with np.save or safetensors."
)
_CONVERT = "which mep does not read. Save the scores as .npy, Parquet or CSV."
_ADVICE = {
    rb"\x80[\x02-\x05]": PICKLE_ADVICE,
    rb"\x89HDF": f"is HDF5, {_CONVERT}",
    rb"MATLAB \d\.\d MAT-file": f"is a MATLAB file, {_CONVERT} In MATLAB, use writematrix.",
    rb"RD[AX][23]\n|X\n\0\0\0[\x02\x03]": f"is an R data file, {_CONVERT}",
    rb"ORC[^ -~\t\r\n]": f"is ORC, {_CONVERT}",
    rb"Obj\x01": f"is Avro, {_CONVERT}",
    rb"SQLite format 3": f"is an SQLite database, {_CONVERT}",
    rb"\xd0\xcf\x11\xe0": f"is an Excel workbook or another Office file, {_CONVERT}",
    rb"%%MatrixMarket": f"is a Matrix Market file, {_CONVERT}",
    rb"\x04\x22\x4d\x18": "is compressed with LZ4. Unpack it, or pipe it in from lz4cat.",
    rb"FEA1\0": "is Feather version 1. Save it again with a current pyarrow.",
    rb"version https://git-lfs": (
        "is a Git LFS pointer, and not the file that it stands for. Fetch that with: git lfs pull"
    ),
}
# A pipe is asked for more than its first bytes only if they start like one of the longer signs.
_LONG_SIGNS = (b"MATLAB ", b"SQLite ", b"%%Matrix", b"version h")


class EmptyFile(MepError):
    """It has no bytes once any compression is undone, or is blank text."""


def refuse_if_known(reader: ByteReader, head: bytes) -> None:
    if not head:
        raise EmptyFile(f"{reader.name}: is empty. Check the command that wrote it.")
    if head.startswith(_LONG_SIGNS):
        head = reader.peek(24)
    for pattern, advice in _ADVICE.items():
        if re.match(pattern, head):
            raise MepError(f"{reader.name}: {advice}")
