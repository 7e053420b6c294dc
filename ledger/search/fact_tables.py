"""The tables of what nodes' values say: model, prompt, usage, cost and scores. `ledger.usage.index` fills them."""

from collections.abc import Callable

from blobstore.sql import Index, Session, Table

FACTS = Table(
    "facts",
    {
        **dict.fromkeys(("seq", "task", "repeats", "request", "twin", "former", "untimed", "duration"), "integer"),
        **dict.fromkeys(("tokens", "cost"), "integer"),
        **dict.fromkeys(("model", "models", "title"), "text"),
        **dict.fromkeys(("prompt", "baggage", "spending", "origin"), "bytes"),
    },
    indexes=(
        Index(("task",)),
        *(Index((column,), f"{column} IS NOT NULL") for column in ("request", "twin", "former")),
    ),
)
"""`ledger.usage.facts.Fact` describes the columns. A node of which there is nothing to say has no row."""
SCORES = Table("scores", {"seq": "integer", "name": "text", "author": "text", "value": "text"}, key_length=3)
"""Each author's last score of a node, under each name."""

NANODOLLARS = 10**9

ShowFacts = Callable[[Session], None]
"""Makes the tables up to date for one transaction. Call it once, before the first query that names them."""

# Over `n`, a row of `nodes`, and `f`, its facts if it has any.
WITH_FACTS = "LEFT JOIN facts f ON f.seq = n.seq"
TIME_IS_KNOWN = "COALESCE(f.untimed, 0) = 0"
DURATION = "CASE WHEN n.duration > 0 THEN n.duration ELSE f.duration END"
TOKENS = "CASE WHEN f.repeats = 0 THEN f.tokens ELSE 0 END"
COST = "CASE WHEN f.repeats = 0 THEN f.cost END"
MEAN_SCORE = "AVG(CAST(s.value AS DOUBLE PRECISION))"


def dollars(nanodollars: float | None) -> float | None:
    return None if nanodollars is None else nanodollars / NANODOLLARS
