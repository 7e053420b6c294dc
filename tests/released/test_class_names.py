"""A stored value names its class, so a class keeps the name that it was released with."""

from pathlib import Path
from pkgutil import resolve_name

from ledger.values.classes import ClassRegistry, class_name, loaded_class
from ledger.values.stored_names import STORED_NAMES

# Each public class of release 0.1.0, and the name that it was stored under.
RELEASED = dict(line.split() for line in Path(__file__).with_name("class_names.txt").read_text().splitlines())


def test_public_classes_are_stored_and_found_under_their_released_names():
    for public, stored in RELEASED.items():
        kind = resolve_name(public)
        assert class_name(kind) == stored
        assert ClassRegistry(kind).get(stored) is kind
        if issubclass(kind, Exception):
            assert loaded_class(stored, BaseException) is kind


def test_the_classes_of_their_fields_keep_their_names_too():
    found = ClassRegistry(*map(resolve_name, RELEASED))
    results = ["ComparedField", "Difference", "Divergence", "Edge", "Step"]
    others = ["access.scope.Scope", "upkeep.references.Holder", "upkeep.selection.SelectedTask"]
    for name in [*(f"investigation.results.{each}" for each in results), *others]:
        assert f"ledger.audit.{name}" in found


def test_no_pinned_class_has_moved_again():
    for defined, stored in list(STORED_NAMES.items()):
        if defined.startswith("ledger."):
            assert class_name(resolve_name(defined)) == stored
