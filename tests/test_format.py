"""A verifier written from docs/format.md alone, which uses none of the project's code to read a ledger."""

import json
import random
import re
from base64 import b64decode, b64encode
from hashlib import sha256
from pathlib import Path

import zstandard
from blake3 import blake3
from msgspec import msgpack
from nacl.secret import Aead
from nacl.signing import SigningKey, VerifyKey

import ledger
from ledger.log.events import decode_event, encode_event
from ledger.log.keys import Secret
from ledger.values import Masker, encode
from tests.support import sql

PAGE = (Path(__file__).parents[1] / "docs/format.md").read_text()


def root_of(leaves):
    if len(leaves) == 1:
        return leaves[0]
    split = 1 << (len(leaves) - 1).bit_length() - 1
    return sha256(b"\x01" + root_of(leaves[:split]) + root_of(leaves[split:])).digest()


def check_signature(entries, signature):
    origin, _, public = msgpack.decode(entries[0])[6][2].split("+", 2)
    root = root_of([sha256(b"\x00" + entry).digest() for entry in entries])
    text = f"{origin}\n{len(entries)}\n{b64encode(root).decode()}\n"
    VerifyKey(b64decode(public)[1:]).verify(text.encode(), signature)
    return text


def derive(purpose, material):
    return blake3(material.encode(), derive_key_context=f"nodeledger 1 {purpose}").digest()


def fingerprint(data):
    return blake3(
        json.dumps(json.loads(data), sort_keys=True, separators=(",", ":"), ensure_ascii=False).encode()
    ).digest()


def read_blobs(url):
    records = {}
    for pack, at, length, header, body in sql(url, "SELECT pack, at, length, header, body FROM frames"):
        data = zstandard.decompress(body or Path(url, "packs", pack).read_bytes()[at : at + length])
        digests, lengths, recipes, *_ = msgpack.decode(header)
        for position, size in enumerate(lengths):
            record, data = data[:size], data[size:]
            records[digests[32 * position :][:32]] = msgpack.decode(record)[1] if position in recipes else [record]

    def read(digest):
        data = b"".join(p if isinstance(p, bytes) else read(p[0])[p[1] : p[1] + p[2]] for p in records[digest])
        assert blake3(data).digest() == digest
        return data

    return read


def test_a_real_ledger_verifies_by_the_written_format(sqlite_url):
    generator, messages = random.Random(0), []
    with ledger.open(sqlite_url) as led:
        trace = led.trace("chat")
        for _ in range(12):
            messages.append(generator.randbytes(500).hex())
            trace.add_node({"type": "chat", "arguments": messages}, {"to": "bob@example.com", "é": 1})
        trace.add_node({"type": "large"}, generator.randbytes(700_000).hex(), files={"src/a.py": "x = 1\n"})
        secret = led.export_key()
    rows = sql(sqlite_url, "SELECT entries, signature FROM segments ORDER BY stop")
    entries = [entry for data, _ in rows for entry in msgpack.decode(zstandard.decompress(data))]
    check_signature(entries, rows[-1][1])
    read, events = read_blobs(sqlite_url), [msgpack.decode(entry) for entry in entries]
    assert [event[3] for event in events] == [0, *range(14)]
    for *_, blobs, body in events[2:]:
        assert fingerprint(read(blobs["input"])) == (body[7] or blobs["input"])
        assert fingerprint(read(blobs["output"])) == (body[8] or blobs["output"])
    folder = msgpack.decode(read(msgpack.decode(read(events[-1][5]["snapshot"]))[b"src"][1]))
    assert read(folder[b"a.py"][1]) == b"x = 1\n"
    task_key = blake3(events[2][2], key=derive("sealing", secret)).digest()
    token = blake3(b"bob@example.com", key=derive("masking", secret)).hexdigest(10)
    assert msgpack.decode(Aead(task_key).decrypt(read(events[2][5]["sealed"]))) == {token: b"bob@example.com"}


def test_the_golden_vectors_hold_by_the_written_format_and_by_the_code():
    listing, note = re.findall(r"```text\n(.*?)```", PAGE.partition("## Golden vectors")[2], re.DOTALL)
    vector = {line[:12].strip(): line[12:] for line in listing.splitlines()}
    entries = [b64decode(vector[f"entry {number}"]) for number in range(3)]
    assert note.startswith(check_signature(entries, b64decode(note.split()[-1])[4:]))
    assert sha256(b"\x00" + entries[2]).hexdigest() == vector["leaf 2"]
    assert fingerprint(vector["input"]).hex() == vector["fingerprint"]
    seed = derive("signing", f"example.com/ledger\n{vector['secret']}")
    assert vector["key"].endswith(b64encode(b"\x01" + bytes(SigningKey(seed).verify_key)).decode())

    secret = Secret(vector["secret"])
    masker = Masker(secret.masking_key)
    action = encode({"type": "send", "arguments": {"to": "bob@example.com"}}, masker, {})
    assert (action.blob.data.decode(), action.blob.digest.hex()) == (vector["input"], vector["digest"])
    assert encode((1, 2**64), masker, {}).blob.data.decode() == vector["output"]
    assert [encode_event(decode_event(entry)) for entry in entries] == entries
    assert secret.signer("example.com/ledger").note(note.partition("\n\n")[0] + "\n") == note
