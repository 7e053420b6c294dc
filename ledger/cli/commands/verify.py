import asyncio
from contextlib import aclosing
from typing import TextIO

import click

from ledger.cli.output import progress_bar, say, say_json
from ledger.cli.support import json_option, note_file, open_ledger
from ledger.values.display import counted
from ledger.verify.report import VerifyReport


def say_report(report: VerifyReport) -> None:
    count = len(report.problems) + report.more_problems
    verdict = "OK" if report.ok else f"FAILED with {counted(count, 'problem')}"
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


async def _verify_ledger(key: str | None, note: str | None, only_new: bool) -> VerifyReport:
    async with aclosing(await open_ledger()) as led:
        with progress_bar("Verifying") as progress:
            return await led.verify(key=key, checkpoint=note, only_new=only_new, progress=progress)


@click.command("verify")
@click.argument("bundle", required=False, type=click.Path(exists=True, dir_okay=False))
@click.option("--key", metavar="VKEY", help="A verifier key that you trust, from `keys show`.")
@click.option("--checkpoint", type=note_file, help="A checkpoint kept elsewhere, which the log must extend.")
@click.option("--only-new", is_flag=True, help="Read only the events that follow --checkpoint.")
@json_option
def command(bundle: str | None, key: str | None, checkpoint: TextIO | None, only_new: bool, as_json: bool) -> None:
    """Check the ledger's signatures, tree, blobs and projections, or check BUNDLE with no ledger."""
    note = checkpoint.read() if checkpoint else None
    if bundle is None:
        report = asyncio.run(_verify_ledger(key, note, only_new))
    elif only_new:
        raise click.UsageError("--only-new is for a ledger: a bundle is always checked whole.")
    else:
        from ledger.verify.bundle.checking import verify_bundle

        report = verify_bundle(bundle, key=key, checkpoint=note)
    say_json(report) if as_json else say_report(report)
    click.get_current_context().exit(0 if report.ok else 1)
