"""Subcommands that verify the log, give evidence from it, and manage the key that signs it."""

import asyncio
from base64 import b64encode
from typing import TextIO

import click

from ledger.api.ledger import Ledger
from ledger.cli.output import progress_bar, say, say_bytes, say_json, warn
from ledger.cli.support import json_option, note_file, open_ledger, with_ledger
from ledger.log.signed_notes import unchecked_checkpoint
from ledger.values.display import counted
from ledger.verify.report import VerifyReport


def _say_verification(report: VerifyReport) -> None:
    count = len(report.problems) + report.more_problems
    verdict = "OK" if report.ok else f"FAILED with {counted(count, 'problem')}"
    erased = f", {report.erased:,} erased" if report.erased else ""
    say(f"{verdict}: {report.events:,} events, {report.blobs:,} blobs{erased}")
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


async def _verify_ledger(key: str | None, note: str | None, witness: tuple[str, ...], only_new: bool) -> VerifyReport:
    async with open_ledger() as led:
        with progress_bar("Verifying") as progress:
            return await led.verify(key=key, checkpoint=note, witness=witness, only_new=only_new, progress=progress)


@click.command("verify")
@click.argument("bundle", required=False, type=click.Path(exists=True, dir_okay=False))
@click.option("--key", metavar="VKEY", help="A verifier key that you trust, from `keys show`.")
@click.option("--checkpoint", type=note_file, help="A checkpoint kept elsewhere, which the log must extend.")
@click.option(
    "--witness",
    multiple=True,
    metavar="VKEY[@URL|@offline]",
    help="A witness that you trust, which must have cosigned the log, and must answer unless you add @offline.",
)
@click.option("--only-new", is_flag=True, help="Read only the events that follow --checkpoint.")
@json_option
def verify_command(
    bundle: str | None,
    key: str | None,
    checkpoint: TextIO | None,
    witness: tuple[str, ...],
    only_new: bool,
    as_json: bool,
) -> None:
    """Check the ledger's signatures, tree, blobs and projections, or check BUNDLE with no ledger."""
    note = checkpoint.read() if checkpoint else None
    if bundle is None:
        report = asyncio.run(_verify_ledger(key, note, witness, only_new))
    elif only_new:
        raise click.UsageError("--only-new is for a ledger: a bundle is always checked whole.")
    else:
        from ledger.verify.bundle.checking import verify_bundle

        report = verify_bundle(bundle, key=key, checkpoint=note, witness=witness)
    say_json(report) if as_json else _say_verification(report)
    click.get_current_context().exit(0 if report.ok else 1)


@click.command("checkpoint")
@click.option("--since", type=note_file, help="Print a proof that the log extends this earlier checkpoint.")
@json_option
@with_ledger()
async def checkpoint_command(led: Ledger, since: TextIO | None, as_json: bool) -> None:
    """Print the newest signed checkpoint, to keep elsewhere."""
    if since:
        proof = await led.prove_consistency(since.read())
        say_json({"proof": proof}) if as_json else say_bytes(proof.encode())
        return
    note = await led.checkpoint()
    if as_json:
        origin, size, root = unchecked_checkpoint(note)
        say_json({"origin": origin, "size": size, "root": b64encode(root).decode(), "note": note})
    else:
        say_bytes(note.encode())


@click.command("prove")
@click.argument("node")
@json_option
@with_ledger()
async def prove_command(led: Ledger, node: str, as_json: bool) -> None:
    """Print a C2SP tlog-proof that NODE, a UUID or TASK:ID, is in the log."""
    proof = await led.prove(node)
    say_json({"proof": proof}) if as_json else say_bytes(proof.encode())


@click.command("bundle")
@click.argument("tasks", nargs=-1, required=True, metavar="TASK...")
@click.option("-o", "--output", required=True, type=click.Path(dir_okay=False), help="The zip file to write.")
@click.option("--no-lineage", is_flag=True, help="Leave out the nodes of other tasks that these use.")
@click.option("--checkpoint", type=note_file, help="Also prove that the log extends this checkpoint.")
@json_option
@with_ledger()
async def bundle_command(
    led: Ledger, tasks: tuple[str, ...], output: str, no_lineage: bool, checkpoint: TextIO | None, as_json: bool
) -> None:
    """Write a task's events, values, files and proofs to one file that can be verified offline."""
    made = await led.bundle(tasks, output, lineage=not no_lineage, checkpoint=checkpoint.read() if checkpoint else None)
    if as_json:
        say_json(made)
        return
    say(f"Wrote {output}: {made.events:,} events of {', '.join(made.tasks)}, and {made.blobs:,} blobs.")
    if made.lineage_nodes:
        say(f"It discloses {counted(made.lineage_nodes, 'used node')} of other tasks.")
    say(f"Check it with `nodeledger verify FILE --key VKEY`. Send the key by another route:\n{made.key}")


@click.command("cat")
@click.argument("digest")
@with_ledger()
async def cat_command(led: Ledger, digest: str) -> None:
    """Print a blob as it is stored. Its BLAKE3 is DIGEST."""
    async for part in led.cat(digest):
        say_bytes(part)


def _say_key(key: str, as_json: bool) -> None:
    say_json({"key": key}) if as_json else say(key)


@click.group("keys")
def keys_command() -> None:
    """Show, export or rotate the ledger's key."""


@keys_command.command("show")
@json_option
@with_ledger()
async def show_key(led: Ledger, as_json: bool) -> None:
    """Print the public verifier key."""
    _say_key(await led.verifier_key(), as_json)


@keys_command.command("export")
@json_option
@with_ledger()
async def export_key(led: Ledger, as_json: bool) -> None:
    """Print the secret, as NODELEDGER_KEY takes it."""
    _say_key(await led.export_key(), as_json)


@keys_command.command("rotate")
@json_option
@with_ledger()
async def rotate_key(led: Ledger, as_json: bool) -> None:
    """Change the signing key. Both keys sign the change, so the first key still verifies the ledger."""
    _say_key(await led.rotate_key(), as_json)
    warn("Wherever NODELEDGER_KEY is set, replace it with the output of `nodeledger keys export`.")


@click.command("adopt")
@json_option
@with_ledger()
async def adopt_command(led: Ledger, as_json: bool) -> None:
    """Carry on a copy, a restored backup, or a ledger whose key is lost.

    It gets a new origin and key, and `verify` reports the adoption from then on.
    """
    key = await led.adopt()
    say_json({"key": key}) if as_json else say(f"Adopted. The verifier key is now {key}")


@click.command("rebuild")
@json_option
@with_ledger()
async def rebuild_command(led: Ledger, as_json: bool) -> None:
    """Recreate every projection from the log."""
    events = await led.rebuild()
    say_json({"events": events}) if as_json else say(f"Rebuilt the projections from {events:,} events.")
