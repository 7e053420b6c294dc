"""Fuzzers of the parsers that do no I/O. Each makes its seeds, and returns a function that tries one case."""

from msgspec import msgpack

import ledger
from blobstore.compression import DENSE, FAST, compress, decompress
from blobstore.frames import Copy, Frame, Recipe, Record, build_frame, read_frame, recipe_record
from ledger.log.events import decode_event, encode_event
from ledger.log.keys import Secret
from ledger.log.segments import CHECK_SIZE, Segment
from ledger.log.signed_notes import VerifierKey, open_checkpoint, open_proof, unchecked_checkpoint
from ledger.maintenance import open_receipt
from ledger.values import Masker, decode, encode
from ledger.values.display import json_text
from tests.fuzz.mutations import mutate_bytes, mutate_json, mutate_packed
from tests.fuzz.specimen import VALUES, make_specimen


async def values(folder):
    originals = {}
    seeds = [encode(value, Masker(bytes(32)), originals).blob.data for value in VALUES]

    async def case(generator):
        data = mutate_json(generator, generator.choice(seeds))
        json_text(decode(data, generator.choice((originals, None)), strict=generator.random() < 0.2))

    return case


async def events(folder):
    await make_specimen(folder)
    async with ledger.open(folder) as led:
        seeds = [encode_event(logged.event) async for logged in led._log.events()]

    async def case(generator):
        if generator.random() < 0.8:
            decode_event(mutate_packed(generator, generator.choice(seeds)))
        else:
            stored = mutate_compressed(generator, compress(msgpack.encode(seeds), FAST, checksum=False))
            for entry in Segment(len(seeds), None, bytes(CHECK_SIZE * len(seeds)), stored).entries():
                decode_event(entry)

    return case


def mutate_compressed(generator, data):
    """Damage a zstd frame, or the MessagePack inside it."""
    if generator.random() < 0.3:
        return mutate_bytes(generator, data)
    return compress(mutate_packed(generator, decompress(data)), FAST)


def mutate_frame(generator, frame):
    """Damage a frame's header, its body or, keeping both sound, one of its recipes."""
    header, choice = msgpack.decode(frame.header), generator.random()
    if choice < 0.15:
        return Frame(frame.header, mutate_bytes(generator, frame.body))
    if choice < 0.5 or not header[2]:
        return Frame(mutate_packed(generator, frame.header), frame.body)
    body, lengths, place = decompress(frame.body), header[1], generator.choice(header[2])
    start, stop = sum(lengths[:place]), sum(lengths[: place + 1])
    recipe = mutate_packed(generator, body[start:stop])
    lengths[place] = len(recipe)
    return Frame(msgpack.encode(header), compress(body[:start] + recipe + body[stop:], FAST))


async def frames(folder):
    first = Record(b"a" * 32, b"some bytes")
    records = [first, recipe_record(b"b" * 32, Recipe(1, [b"new", Copy(first.digest, 2, 5), Copy(b"c" * 32, 0, 1)]))]
    seeds = [build_frame(records, level) for level in (FAST, DENSE)]

    async def case(generator):
        for record in read_frame(mutate_frame(generator, generator.choice(seeds))):
            if record.is_recipe:
                record.recipe()

    return case


async def notes(folder):
    """What is accepted must also be what was signed."""
    receipt = await make_specimen(folder)
    async with ledger.open(folder) as led:
        checkpoint, proof, secret = await led.checkpoint(), await led.prove("task:002"), await led.export_key()
        keys = [declared.key for declared in led._log.state.keys]
    signed = [
        (checkpoint, lambda text: open_checkpoint(text, keys)),
        (proof, lambda text: open_proof(text, keys)),
        (receipt, lambda text: open_receipt(text, *map(str, keys))),
    ]
    unsigned = [
        (checkpoint, unchecked_checkpoint),
        (str(keys[0]), VerifierKey.parse),
        (secret, lambda text: Secret.parse(text).signer("origin")),
    ]

    async def case(generator):
        seed, parse = pair = generator.choice(signed + unsigned)
        # As the command line and the environment decode bytes.
        found = parse(mutate_bytes(generator, seed.encode()).decode(errors="surrogateescape"))
        assert pair in unsigned or found == parse(seed), "a changed note was accepted"

    return case
