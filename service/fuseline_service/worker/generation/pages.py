"""Who holds which page of the key-value cache, and which prefixes the pages hold."""

import hashlib
from array import array
from collections import OrderedDict
from collections.abc import Sequence


def prefix_key(before: bytes, tokens: Sequence[int]) -> bytes:
    """A hash of a whole page's tokens and of all the tokens before them."""
    return hashlib.sha256(before + array("q", tokens).tobytes()).digest()


class PagePool:
    def __init__(self, pages: int) -> None:
        self.size = pages
        self._free = list(reversed(range(pages)))
        self._holders = [0] * pages
        self._by_key: dict[bytes, int] = {}
        self._keys: dict[int, bytes] = {}
        self._reusable: OrderedDict[int, None] = OrderedDict()  # unheld; the first to go is first

    @property
    def free(self) -> int:
        return len(self._free)

    @property
    def available(self) -> int:
        return len(self._free) + len(self._reusable)

    def allocate(self) -> int:
        """The caller must check that a page is `available`."""
        if self._free:
            page = self._free.pop()
        else:
            page, _ = self._reusable.popitem(last=False)
            del self._by_key[self._keys.pop(page)]
        self._holders[page] = 1
        return page

    def find(self, key: bytes) -> int | None:
        return self._by_key.get(key)

    def is_held(self, page: int) -> bool:
        return self._holders[page] > 0

    def share(self, page: int) -> None:
        self._holders[page] += 1
        self._reusable.pop(page, None)

    def publish(self, page: int, key: bytes) -> None:
        """Offers a page to the prefix cache. It must be full, and is never written again."""
        if key not in self._by_key:
            self._by_key[key], self._keys[page] = page, key

    def release(self, pages: Sequence[int]) -> None:
        """A sequence's last pages are given up first, since they are no use without the earlier."""
        for page in reversed(pages):
            self._holders[page] -= 1
            if self._holders[page]:
                continue
            if page in self._keys:
                self._reusable[page] = None
            else:
                self._free.append(page)
