"""The one error that users are meant to see."""


class MepError(ValueError):
    """Input that `mep` refuses. The message names the cause and the fix."""
