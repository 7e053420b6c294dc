"""What the campaign and the fuzzers have in common as commands."""

import logging
import os
import traceback


def show_once(seen, title, error):
    """Print a failure, unless one from the same line was printed."""
    last = traceback.extract_tb(error.__traceback__)[-1]
    if (place := (type(error), last.filename, last.lineno)) not in seen:
        seen.add(place)
        print(f"{title}\n{''.join(traceback.format_exception(error, limit=-4))[-2500:]}", flush=True)


def summary(outcomes):
    return ", ".join(f"{count} {outcome}" for outcome, count in sorted(outcomes.items()))


def isolate():
    """Keep away from the user's ledger and key, and keep warnings out of the counts."""
    logging.disable()
    for name in ("NODELEDGER_URL", "NODELEDGER_BLOBS", "NODELEDGER_KEY"):
        os.environ.pop(name, None)
