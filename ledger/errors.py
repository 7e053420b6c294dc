"""The errors that the ledger raises, grouped by what the caller can do next."""


class LedgerError(Exception):
    """The base of every error raised by this package."""


class InvalidInputError(LedgerError, ValueError):
    """An argument, setting or file cannot be used. Nothing was written."""


class LimitError(InvalidInputError):
    """The input is past a stated limit. Nothing was written."""


class MissingExtraError(LedgerError, ImportError):
    """The feature needs an optional dependency."""

    def __init__(self, feature: str, extra: str) -> None:
        super().__init__(f"{feature} needs the '{extra}' extra: pip install 'nodeledger[{extra}]'")


class TraceSystemError(LedgerError):
    """A request does not fit the task's tree."""


class NodeNotFoundError(TraceSystemError):
    """No node has this label or UUID."""


class InvalidNodeStateError(TraceSystemError):
    """The node exists, but the operation does not apply to it."""


class TraceNotInitializedError(TraceSystemError):
    """The task does not exist, or `initialize` was not called."""


class TraceAlreadyExistsError(TraceSystemError):
    """A new task was demanded, and one with this id exists."""


class FileSystemStateError(LedgerError):
    """The base of storage errors: the database, packs or key files could not be used."""


class LedgerNotFoundError(FileSystemStateError):
    """There is no ledger at this location."""


class FormatVersionError(FileSystemStateError):
    """A newer release wrote this data. Upgrade nodeledger."""


class MissingKeyError(LedgerError):
    """Appending or unmasking needs the ledger's secret, which was not found."""


class IntegrityError(LedgerError):
    """Stored data is not what was signed."""


class AdoptionRequiredError(IntegrityError):
    """Appending here would make one key sign two histories. See `nodeledger adopt`."""


class ReplayError(LedgerError):
    """The record cannot stand in for a call or give a value back exactly."""
