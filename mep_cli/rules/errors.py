"""The errors that users are meant to see."""

_LONGEST_MESSAGE = 8000


def shortened(text: str, longest: int = _LONGEST_MESSAGE) -> str:
    """Without its middle, if it is too long. Names from files can be of any length."""
    if len(text) <= longest:
        return text
    kept = longest // 2
    return f"{text[:kept]}[{len(text) - 2 * kept:,} more characters]{text[-kept:]}"


class MepError(ValueError):
    """Input that `mep` refuses. The message names the cause and the fix."""


class SystemFailure(MepError):
    """The system could not read or write a file. Another try may go better."""
