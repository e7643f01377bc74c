"""Keeping the caches under their size limit."""

from collections.abc import Mapping, Sequence
from contextlib import suppress

from fuseline_service.store.folder import Folder


def evict(
    objects: Folder, entries: Mapping[str, Sequence[str]], spared: set[str], max_bytes: int
) -> set[str]:
    """Delete the least recently used entries, each a list of keys. Returns those that are left."""
    sizes, last_used = dict.fromkeys(entries, 0), dict.fromkeys(entries, 0)
    for entry, keys in entries.items():
        for key in keys:
            with suppress(FileNotFoundError):
                status = (objects.root / key).stat()
                sizes[entry] += status.st_size
                last_used[entry] = max(last_used[entry], status.st_mtime_ns)
    excess = sum(sizes.values()) - max_bytes
    for entry in sorted(entries.keys() - spared, key=last_used.__getitem__):
        if excess <= 0:
            break
        objects.delete(*entries[entry])
        excess -= sizes.pop(entry)
    return set(sizes)
