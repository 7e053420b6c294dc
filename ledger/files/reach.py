"""Every blob that a snapshot needs, for verification, bundles and collection."""

from collections.abc import AsyncIterator

from blobstore import Digest
from ledger.files.tree import decode_folder
from ledger.store.interface import Blobs

_FOLDERS_PER_READ = 256


async def reachable(store: Blobs, root: Digest, seen: set[Digest]) -> AsyncIterator[list[Digest]]:
    """Yield, in batches, the digests of `root` and all below it, skipping the folders in `seen`.

    Folders are added to `seen` as they are read, so one set passed for many snapshots walks each folder once.
    Put nothing else in it: a file can have the same bytes as a folder. A file's digest is yielded again with
    each new folder that lists it. A missing or damaged folder raises the store's error.
    """
    waiting = [root]
    while waiting:
        batch = [digest for digest in dict.fromkeys(waiting[-_FOLDERS_PER_READ:]) if digest not in seen]
        del waiting[-_FOLDERS_PER_READ:]
        if not batch:
            continue
        found = dict.fromkeys(batch)
        for digest, data in (await store.get_many(batch)).items():
            for entry in decode_folder(digest, data).values():
                if entry.is_folder:
                    waiting.append(entry.digest)
                else:
                    found[entry.digest] = None
        seen.update(batch)
        yield list(found)
