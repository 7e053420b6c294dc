from typing import TextIO

import click

from ledger.api.ledger import Ledger
from ledger.audit.report import VerifyReport
from ledger.cli.output import progress_bar, say, say_json
from ledger.cli.support import json_option, with_ledger


def say_report(report: VerifyReport) -> None:
    count = len(report.problems) + report.more_problems
    verdict = "OK" if report.ok else f"FAILED with {count} problem{'s' * (count != 1)}"
    say(
        f"{verdict}: {report.events:,} events, {report.blobs:,} blobs"
        + f", {report.erased:,} erased" * bool(report.erased)
    )
    for heading, lines in (
        ("Problems", report.problems),
        ("Notes", report.notes),
        ("Proved", report.proved),
        ("Not proved", report.not_proved),
    ):
        if lines:
            say(f"\n{heading}:")
            for line in lines:
                say(f"  - {line}")


@click.command("verify")
@click.option("--key", metavar="VKEY", help="A verifier key that you trust, from `keys show`.")
@click.option(
    "--checkpoint", type=click.File(encoding="utf-8-sig", errors="replace"), help="A checkpoint kept elsewhere."
)
@json_option
@with_ledger()
async def command(led: Ledger, key: str | None, checkpoint: TextIO | None, as_json: bool) -> int:
    """Check the signatures, the tree, every blob and the projections."""
    note = checkpoint and f"{checkpoint.read().strip()}\n"
    with progress_bar("Verifying") as progress:
        report = await led.verify(key=key, checkpoint=note or None, progress=progress)
    say_json(report) if as_json else say_report(report)
    return 0 if report.ok else 1
