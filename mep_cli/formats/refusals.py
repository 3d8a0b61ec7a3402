"""Files that mep knows by their first bytes and does not read, with what to do about each."""

import re

from mep_cli.rules.errors import MepError

PICKLE_ADVICE = (
    "is a pickle or a torch.save file, which mep never loads, since that can run code. "
    "Load it in Python and save the array with np.save or safetensors."
)
_ADVICE = {
    rb"\x80[\x02-\x05]": PICKLE_ADVICE,
    rb"\x1f\x8b|\x28\xb5\x2f\xfd|BZh\d1AY|\xfd7zXZ": (
        "is compressed. Unpack it, or pipe it in, as with <(zcat FILE)."
    ),
    rb"\x89HDF": "is HDF5, which mep does not read. Save the array as .npy or Parquet.",
    rb"FEA1\0": "is Feather version 1. Save it again with a current pyarrow.",
    rb"\Z": "is empty. Check the command that wrote it.",
}


def refuse_if_known(name: str, head: bytes) -> None:
    for pattern, advice in _ADVICE.items():
        if re.match(pattern, head):
            raise MepError(f"{name}: {advice}")
