"""The fault campaign. It prints its counts, and exits with 1 if a promise was broken. See docs/testing.md."""

import argparse
import sys
import tempfile
from collections import Counter
from functools import partial
from itertools import product
from pathlib import Path

from tests.faults.campaign import FAULTS, Campaign
from tests.faults.child import SYNCS
from tests.faults.damage import TARGETS, Damage
from tests.faults.operations import OPERATIONS
from tests.faults.reporting import isolate, show_once, summary
from tests.faults.servers import SERVER_FAULTS, SERVER_OPERATIONS, ServerCampaign, running_servers

_EVERY_FAULT = list(dict.fromkeys([*FAULTS, *SERVER_FAULTS]))


def parse_arguments():
    parser = argparse.ArgumentParser(prog="python -m tests.faults", description=__doc__)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--operations", nargs="*", choices=OPERATIONS, default=list(OPERATIONS))
    parser.add_argument("--faults", nargs="*", choices=_EVERY_FAULT, default=_EVERY_FAULT)
    parser.add_argument("--limit", type=int, help="trials of each fault in each operation (default: every one)")
    parser.add_argument("--at", nargs="+", default=(), help="only at these calls, such as fsync or pwrite64:12")
    parser.add_argument("--kills", type=int, default=170, help="kills in each operation")
    parser.add_argument("--bytes", type=int, default=2000, help="bytes to change in each of database, WAL and packs")
    parser.add_argument("--servers", action="store_true", help="instead, break connections to PostgreSQL and S3")
    parser.add_argument("--no-sync", action="store_true", help="make syncs do nothing, which power-cut must notice")
    return parser.parse_args()


def tally(title, trials):
    """Judge each trial, print one line of counts and each distinct failure, and return the counts."""
    outcomes, seen = Counter(), set()
    for what, judge in trials:
        try:
            outcomes[judge() or "passed"] += 1
        except Exception as error:
            outcomes["FAILED"] += 1
            show_once(seen, f"{title}: {what}", error)
    print(f"{title:30}{summary(outcomes)}", flush=True)
    return outcomes


def on_files(options, folder, totals):
    sabotage = [f"{name}:retval=0" for name in SYNCS if options.no_sync]
    for name in options.operations:
        seed = f"{options.seed} {name}"
        campaign = Campaign(
            OPERATIONS[name],
            folder / name,
            seed,
            limit=options.limit,
            kills=options.kills,
            at=options.at,
            sabotage=sabotage,
        )
        for fault in (fault for fault in options.faults if fault in FAULTS):
            trials = ((what, partial(campaign.judge, reports)) for what, reports in FAULTS[fault](campaign))
            totals.setdefault(fault, Counter()).update(tally(f"{name} {fault}", trials))
    if options.bytes:
        damage = Damage(folder / "damage", options.seed)
        for target in TARGETS:
            trials = ((what, damage.judge) for what in damage.change(target, options.bytes))
            totals.setdefault("changed-byte", Counter()).update(tally(f"{target} changed-byte", trials))


def on_servers(options, folder, totals):
    with running_servers() as servers:
        for name in (name for name in options.operations if name in SERVER_OPERATIONS):
            campaign = ServerCampaign(OPERATIONS[name], folder / name, servers, f"{options.seed} {name}", options.limit)
            for server, fault in product(
                ("postgres", "s3"), [each for each in SERVER_FAULTS if each in options.faults]
            ):
                outcomes = tally(f"{name} {server} {fault}", campaign.trials(server, fault))
                totals.setdefault(fault, Counter()).update(outcomes)


def main():
    options, totals = parse_arguments(), {}
    isolate()
    sys.dont_write_bytecode = True
    with tempfile.TemporaryDirectory(prefix="nodeledger-faults-") as scratch:
        folder = Path(scratch).resolve()
        (on_servers if options.servers else on_files)(options, folder, totals)
    for fault, outcomes in totals.items():
        print(f"{f'all {fault}':30}{summary(outcomes)}")
    return any(outcomes["FAILED"] for outcomes in totals.values())


if __name__ == "__main__":
    sys.exit(main())
