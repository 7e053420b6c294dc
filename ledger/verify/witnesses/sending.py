"""Sending the newest checkpoint to a witness. No lock is held while it is waited for."""

import re
from base64 import b64encode
from dataclasses import replace
from functools import partial

from blobstore.sql import Session
from ledger.errors import IntegrityError, LedgerError, UnavailableError
from ledger.log.cosignatures import AddCheckpoint, open_cosigned, witness_key
from ledger.log.keys import Secret
from ledger.log.log import Log
from ledger.log.signed_notes import signature_line
from ledger.times import moment
from ledger.verify.witnesses.http import KEY_CHANGES, request
from ledger.verify.witnesses.roster import Witness, keep_cosigned

_ATTEMPTS = 4
_EARLIER_KEYS = 15  # Every witness accepts 16 signatures.
_FORKED = "it has cosigned another history of this ledger, so this one was rewritten or is a copy that was written to"


async def sync_witness(log: Log, witness: Witness) -> Witness:
    """Have a witness cosign the newest checkpoint. If it does not, the result has an `error`."""
    try:
        return await _sync(log, witness)
    except LedgerError as error:
        return replace(witness, error=str(error))


async def _sync(log: Log, witness: Witness) -> Witness:
    old_size, is_confirmed = witness.events, False
    for _ in range(_ATTEMPTS):
        size, key, note, body, headers = await log.read(partial(_prepare, log, old_size))
        if old_size > size:
            raise IntegrityError(f"it has seen {old_size} events, and the ledger has {size}: it was cut, or is a copy")
        status, text = await request(witness.url, "add-checkpoint", body, headers)
        if status == 200:
            cosigned = open_cosigned(note + text, witness_key(witness.key))
            await log.database.write(partial(keep_cosigned, cosigned, note + text))
            return Witness(witness.url, witness.key, size, moment(cosigned.time * 1_000_000))
        if status == 409 and re.fullmatch(r"[0-9]{1,18}\n?", text):
            # The witness is at another size: an answer was lost, or another process sent a checkpoint.
            is_confirmed, old_size = int(text) == old_size, int(text)
        elif status in (403, 404):
            raise UnavailableError(f"it does not know this ledger's key ({status}). Give its operator {key}")
        elif status != 422:
            raise UnavailableError(f"it answered {status}: {text.strip()[:200]!r}")
        if status == 422 or is_confirmed:  # Before version 1.1 of the protocol, another root of that size was a 409.
            raise IntegrityError(_FORKED)
    raise UnavailableError("other processes kept sending it checkpoints first; try again")


def _prepare(log: Log, old_size: int, session: Session) -> tuple[int, str, str, str, dict[str, str]]:
    """Return the log's size, key and checkpoint, and the body and headers of the request."""
    state = log.state
    proof = state.prove_consistency(session, old_size) if 0 < old_size < state.size else []
    keys = [declared for declared in state.keys if declared.key.name == state.key.name]
    changes = [f"{new.at} {new.key} {b64encode(new.event.endorsement or b'').decode()}" for new in keys[1:]]
    headers = {KEY_CHANGES: ", ".join(changes[-_EARLIER_KEYS:])} if changes else {}
    body = AddCheckpoint(old_size, proof, state.note + _signatures_by_earlier_keys(log))
    return state.size, str(state.key), state.note, str(body), headers


def _signatures_by_earlier_keys(log: Log) -> str:
    """Sign with the earlier keys that are at hand too, for a witness that has not been told of a rotation."""
    state, origin = log.state, log.state.key.name
    secrets = [form for secret in log.guard.keyring.candidates(origin) for form in (secret, Secret(secret.root))]
    signers = {signer.key: signer for signer in (secret.signer(origin) for secret in secrets)}
    earlier = [signers[declared.key] for declared in state.keys[:-1] if declared.key in signers]
    return "".join(signature_line(each.key, each.sign(state.checkpoint.text)) for each in earlier[-_EARLIER_KEYS:])
