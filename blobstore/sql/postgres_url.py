"""Reading a `postgresql://` URL: libpq's own syntax, plus `schema=`. No message here repeats the URL."""

import os
import re
from dataclasses import dataclass, field
from typing import Any, Self
from urllib.parse import unquote

import psycopg
from psycopg.conninfo import conninfo_to_dict

DEFAULT_SCHEMA = "nodeledger"
# A server or network that has gone silent is noticed within about half a minute.
_KEEPALIVE = {"keepalives_idle": 10, "keepalives_interval": 5, "keepalives_count": 4, "tcp_user_timeout": 30_000}
_MALFORMED = (
    "the PostgreSQL URL is malformed. Write postgresql://user:password@host:port/database?schema=name, "
    "with any @ / ? % or space in a value percent-encoded, and only options that libpq knows"
)


@dataclass(frozen=True)
class Address:
    """Where a store is: libpq's connection options, and a schema."""

    options: dict[str, Any] = field(repr=False)
    schema: str
    label: str
    """Names the database in messages. Holds no password."""

    @classmethod
    def parse(cls, url: str) -> Self:
        """Raises `ValueError` if the URL or its schema name is malformed."""
        # Refuse a password with a bare @ / or ?. libpq would take part of it for a host or database, and print that.
        if "@" in re.sub(r"^\w+://[^@/?]*@", "", url):
            raise ValueError(_MALFORMED)
        base, _, query = url.partition("?")
        pairs = [pair for pair in query.split("&") if pair]
        named = [pair for pair in pairs if pair.startswith("schema=")]
        schema = unquote(named[-1].partition("=")[2]) if named else DEFAULT_SCHEMA
        if not re.fullmatch(r"(?!pg_)[a-z_][a-z0-9_]{0,62}", schema):
            raise ValueError("a schema's name is up to 63 of a-z, 0-9 and _, and begins with neither a digit nor pg_")
        others = "&".join(pair for pair in pairs if pair not in named)
        try:
            given = conninfo_to_dict(f"{base}?{others}" if others else base)
        except (psycopg.Error, UnicodeError):
            raise ValueError(_MALFORMED) from None
        defaults = {
            **_KEEPALIVE,
            "connect_timeout": os.environ.get("PGCONNECT_TIMEOUT", 10),
            "fallback_application_name": "nodeledger",
        }
        server = ":".join(str(given[part]) for part in ("host", "port") if part in given)
        label = f"postgresql://{server}/{given.get('dbname', '')}?schema={schema}"
        return cls({**defaults, **given, "client_encoding": "UTF8"}, schema, label)
