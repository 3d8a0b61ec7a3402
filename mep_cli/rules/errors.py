"""The one error that users are meant to see."""


class MepError(ValueError):
    """Input that `mep` refuses. The message names the cause and the fix."""


def describe_os_error(error: OSError) -> str:
    """The system's words for what went wrong, without Python's decoration."""
    return error.strerror or str(error)
