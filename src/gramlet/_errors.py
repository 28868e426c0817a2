"""The errors that gramlet raises on purpose. Each carries one message that names its cause."""

OVERWRITE = "pass --overwrite (overwrite=True in Python)"


class GramletError(Exception):
    """The error that gramlet raises for bad input, a damaged file, or a problem on this machine.

    Its message names the cause and, where there is one, the remedy. It may name an option as the commands
    spell it. In Python, an option such as `--max-kl` is the keyword argument `max_kl`.
    """


class RowIdError(GramletError, IndexError):
    """A row id is out of range for its table."""


class UnknownTableError(GramletError, KeyError):
    """A pack has no table of this name."""

    __str__ = GramletError.__str__  # KeyError would put the message in quotes
