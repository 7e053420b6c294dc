"""Judging a log's keys and signatures against what is known from outside it."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import pairwise
from typing import NamedTuple

from ledger.audit.report import VerifyReport
from ledger.log.keys import DeclaredKey, Keyring, first_unendorsed, handed_over
from ledger.log.notes import Checkpoint, VerifierKey


class Anchor(NamedTuple):
    """An earlier checkpoint that the log has to extend, and how to speak of it."""

    checkpoint: Checkpoint
    source: str


class Trusted(NamedTuple):
    key: VerifierKey
    source: str
    advice: str = ""


def held_key(chain: Sequence[DeclaredKey], keyring: Keyring) -> Trusted | None:
    for declared in reversed(chain):
        if any(
            secret.signer(declared.key.name).key == declared.key for secret in keyring.candidates(declared.key.name)
        ):
            return Trusted(declared.key, "the secret held on this machine")
    return None


def judge_chain(report: VerifyReport, chain: Sequence[DeclaredKey], roots: Mapping[int, bytes]) -> None:
    """Check each change of key. `roots` has the tree's root just before each."""
    for old, new in pairwise(chain):
        if new.at in roots and not handed_over(old, new, roots[new.at]):
            report.add("signature", f"the events before this change of key were not signed by {old.key.name}", new.at)
        endorsed = first_unendorsed([old, new], old.key) is None
        if new.event.reason == "adopted":
            consent = "with" if endorsed else "WITHOUT"
            report.notes.append(
                f"At event {new.at} the ledger was adopted as {new.key.name}, {consent} the earlier key's consent. "
                f"{old.key.name} may have had other events after that point."
            )
        elif endorsed and new.event.reason == "rotated":
            report.notes.append(f"At event {new.at} the signing key was rotated.")
        else:
            report.add("key", "the key changes here without the consent of the earlier one", new.at)


def judge_key(report: VerifyReport, chain: Sequence[DeclaredKey], trusted: Trusted | None) -> None:
    if trusted is None:
        report.not_proved.append(
            "Who signed it: the key came from the ledger itself, so anyone could have rewritten and signed it again. "
            "Pass a key that you trust with --key."
        )
    elif stranger := first_unendorsed(chain, trusted.key):
        message = f"from here on the log is signed by {stranger.key}, which {trusted.source} does not vouch for"
        report.add("key", f"{message}{trusted.advice}", stranger.at)
    elif not report.found("event", "signature", "key"):
        report.proved.append(f"The signing key matches {trusted.source}.")


def judge_anchors(report: VerifyReport, anchors: Iterable[Anchor], roots: Mapping[int, bytes]) -> None:
    anchored = 0
    for checkpoint, source in anchors:
        if checkpoint.size > report.events:
            message = f"the log has {report.events} events, but {source} had {checkpoint.size}"
            report.add("checkpoint", f"{message}: its tail was cut, or it is an older copy", report.events)
        elif roots.get(checkpoint.size) == checkpoint.root:
            report.proved.append(f"The log extends {source}, of {checkpoint.size} events.")
            anchored = max(anchored, checkpoint.size)
        elif checkpoint.size in roots:
            report.add("checkpoint", f"the first {checkpoint.size} events are not those of {source}")
    if anchored < report.events and not report.found("checkpoint"):
        reach = f"after event {anchored - 1}" if anchored else "from the end"
        report.not_proved.append(
            f"That nothing was cut or rewritten {reach} by someone with the key, or with an older copy: "
            "only a checkpoint kept elsewhere can show that. See `nodeledger checkpoint` and --checkpoint."
        )
