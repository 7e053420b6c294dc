"""Why a request made with a token was refused."""

from ledger.errors import InvalidInputError, InvalidNodeStateError, LedgerError


class UnauthenticatedError(LedgerError):
    """The token is missing, unknown, expired or revoked."""


class ForbiddenError(LedgerError):
    """The token is good, but its role or scope does not allow this."""


class NotFoundError(InvalidInputError):
    """There is no such token, blob, file or masked value in the caller's scope."""


class KeyReusedError(InvalidNodeStateError):
    """An idempotency key came again with another node."""
