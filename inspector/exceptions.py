"""What the package raises and warns with when the input, not the code, is at fault."""

import warnings


class InspectorError(Exception):
    """Input that cannot be used. The message names the file, the cause and the remedy."""


class InspectorWarning(UserWarning):
    """An answer was given, but with a doubt that its reader should know."""


def warn(message: str) -> None:
    warnings.warn(message, InspectorWarning, stacklevel=2)
