"""The errors that gramlet raises on purpose. Each carries one message that names its cause."""


class GramletError(Exception):
    """Bad input, a damaged file, or a fault of the machine that the user can act on."""


class RowIdError(GramletError, IndexError):
    """A row id outside its table."""


class UnknownTableError(GramletError, KeyError):
    """A table name that a pack does not have."""

    __str__ = GramletError.__str__  # KeyError would put the message in quotes
