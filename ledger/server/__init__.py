"""The HTTP server: the JSON API, OTLP ingest and the audit site. It needs the `server` extra."""

from ledger.errors import MissingExtraError

try:
    from ledger.server.app import create_app
    from ledger.server.limits import Limits
    from ledger.server.running import Server
except ModuleNotFoundError as error:
    raise MissingExtraError("the server", "server") from error

__all__ = ["Limits", "Server", "create_app"]
