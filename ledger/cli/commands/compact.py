import click

from ledger.api.ledger import Ledger
from ledger.cli.commands.erase import say_tasks
from ledger.cli.output import progress_bar, say, say_json
from ledger.cli.support import json_option, with_ledger
from ledger.maintenance import Compaction
from ledger.values.display import counted


def _say_compaction(report: Compaction) -> None:
    def did(planned: str, done: str) -> str:
        return f"Would {planned}" if report.dry_run else done

    if report.expired:
        say_tasks(f"{did('erase', 'Erased')} {counted(len(report.expired), 'task')} past retention:", report.expired)
    if report.held:
        say_tasks(f"Past retention, but kept by a legal hold, {counted(len(report.held), 'task')}:", report.held)
    say(
        f"{did('remove', 'Removed')} {counted(report.blobs_removed, 'unused blob')} "
        f"({counted(report.bytes_removed, 'byte')}) and {counted(report.packs_removed, 'pack')}."
    )
    say(
        f"{did('rewrite', 'Rewrote')} {counted(report.frames_rewritten, 'frame')}, "
        f"and {'move' if report.dry_run else 'moved'} {report.frames_moved:,} from the database to packs."
    )
    if report.bytes_after is None:
        say(f"Blobs take {counted(report.bytes_before, 'byte')}.")
    else:
        say(f"Blobs took {counted(report.bytes_before, 'byte')}, and now take {report.bytes_after:,}.")
    for note in report.notes:
        say(f"Left alone: {note}")


@click.command("compact")
@click.option("--dry-run", is_flag=True, help="Say what would be done, and write nothing.")
@click.option(
    "--move-after", default="30d", show_default=True, metavar="AGE", help="Move older blobs to packs; or `off`."
)
@click.option(
    "--move-over",
    type=click.IntRange(min=0),
    default=256,
    show_default=True,
    metavar="KIB",
    help="Move blobs of this size to packs; 0 is off.",
)
@click.option("--own-packs", is_flag=True, help="After a move or `adopt`: no other ledger needs the earlier packs.")
@json_option
@with_ledger()
async def command(led: Ledger, dry_run: bool, move_after: str, move_over: int, own_packs: bool, as_json: bool) -> None:
    """Apply retention, finish erasures, remove unused blobs and store the rest densely.

    It is safe beside writers, and if it is killed.
    """
    with progress_bar("Compacting") as progress:
        report = await led.compact(
            dry_run=dry_run,
            move_after=None if move_after == "off" else move_after,
            move_over=move_over * 1024 or None,
            own_packs=own_packs,
            progress=progress,
        )
    say_json(report) if as_json else _say_compaction(report)
