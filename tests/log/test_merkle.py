import json
from base64 import b64decode

import pytest
from blake3 import blake3

from ledger import IntegrityError, InvalidInputError
from ledger.log import merkle
from ledger.log.merkle import InvalidProofError
from ledger.log.signed_notes import Checkpoint, Signer, VerifierKey, open_checkpoint

LEAVES = [merkle.leaf_hash(b"%d" % number) for number in range(20)]


def read(subtree):
    level, index = subtree
    return merkle.root_of(LEAVES[index << level : (index + 1) << level])


def damaged(proof):
    for position, value in enumerate(proof):
        yield [*proof[:position], bytes([value[0] ^ 1]) + value[1:], *proof[position + 1 :]]
        yield [*proof[:position], *proof[position + 1 :]]
    yield [*proof, LEAVES[0]]


def passes(check, *arguments):
    try:
        check(*arguments)
    except InvalidProofError:
        return False
    return True


def vectors(samples, kind):
    cases = {path: json.loads(path.read_text()) for path in (samples / "vectors/merkle" / kind).rglob("*.json")}
    assert len(cases) == 98
    return [(path, case, [b64decode(value) for value in case["proof"] or []]) for path, case in cases.items()]


def test_the_official_inclusion_vectors(samples):
    for path, case, proof in vectors(samples, "inclusion"):
        arguments = case["leafIdx"], b64decode(case["leafHash"]), case["treeSize"], b64decode(case["root"])
        assert passes(merkle.check_inclusion, proof, *arguments) != case["wantErr"], path


def test_the_official_consistency_vectors(samples):
    for path, case, proof in vectors(samples, "consistency"):
        arguments = case["size1"], b64decode(case["root1"]), case["size2"], b64decode(case["root2"])
        assert passes(merkle.check_consistency, proof, *arguments) != case["wantErr"], path


@pytest.mark.parametrize("size", range(1, len(LEAVES) + 1))
def test_every_proof_of_every_small_tree_holds_until_it_is_damaged(size):
    root = merkle.root_of(LEAVES[:size])
    for index in range(size):
        for check, proof, claim in (
            (merkle.check_inclusion, merkle.prove_inclusion(index, size, read), (index, LEAVES[index])),
            (
                merkle.check_consistency,
                merkle.prove_consistency(index + 1, size, read),
                (index + 1, merkle.root_of(LEAVES[: index + 1])),
            ),
        ):
            check(proof, *claim, size, root)
            assert not any(passes(check, bad, *claim, size, root) for bad in damaged(proof))


VKEY = "example.com/ledger+93727de6+AQOhB7/zzhC+HXDdGOdLwJln5NYwm6UNXx3chmQSVTG4"
NOTE = (
    "example.com/ledger\n7\nY7AVYQ+vF8XXM98Lvh4lEhggwaTzL/XPjjK7V9GylbQ=\n\n— example.com/ledger "
    "k3J95kme4nx2ylCFLPoW4gstO296/c1Z5mKlnsyS1dAolN89cH3p6zdiBMmXSNyZ4DAR67NiTWi/dcpDFo/3DvR3OwY=\n"
)


def test_a_checkpoint_is_the_one_that_go_accepts():
    signer = Signer("example.com/ledger", bytes(range(32)))
    root = merkle.root_of([merkle.leaf_hash(blake3(b"event %d" % number).digest()) for number in range(7)])
    checkpoint = Checkpoint("example.com/ledger", 7, root)
    assert (str(signer.key), signer.note(checkpoint.text)) == (VKEY, NOTE)
    assert open_checkpoint(NOTE + "— witness.example AAAAAAAA\n", [VerifierKey.parse(VKEY)]) == checkpoint


@pytest.mark.parametrize(
    "note",
    [NOTE.replace("\n7\n", "\n8\n"), NOTE.replace("k3J95kme", "k3J95kmf"), NOTE[:-1], NOTE.replace("\n", "\r\n"), ""],
)
def test_a_changed_note_is_refused(note):
    with pytest.raises(IntegrityError):
        open_checkpoint(note, [VerifierKey.parse(VKEY)])


def test_a_note_by_another_key_and_a_mistyped_key_are_refused():
    with pytest.raises(IntegrityError, match="no known key"):
        open_checkpoint(NOTE, [Signer("example.com/ledger", bytes(32)).key])
    with pytest.raises(InvalidInputError, match="verifier key"):
        VerifierKey.parse(VKEY.replace("93727de6", "93727de7"))
