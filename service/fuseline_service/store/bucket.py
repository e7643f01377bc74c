"""A prefix of an S3 bucket, as an object store. The AWS_* variables say how to reach it."""

import os
import re
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING

from obstore import exceptions
from obstore.store import S3Store

from fuseline_service.store.objects import StoreUnavailable, side_by_side

if TYPE_CHECKING:
    from obstore import PutMode
    from obstore.store import ClientConfig

_PART_BYTES = 8 << 20
_MOST_PARTS = 9000  # S3 takes 10,000


class ObjectBucket:
    def __init__(self, url: str) -> None:
        with _reaching():
            self._reads = _client(url, {"timeout": "5s"}, retry_seconds=1)
            # SeaweedFS makes the loser of a race for a key wait 2 s, each time that it loses.
            self._writes = _client(url, {"timeout": "30s"}, retry_seconds=1)
            self._files = _client(url, {"timeout": "1d", "read_timeout": "60s"}, retry_seconds=10)
        self._fetched: dict[str, tuple[str | None, bytes]] = {}

    def get(self, key: str) -> bytes | None:
        return self._get_tagged(key)[1]

    def get_all(self, prefix: str) -> dict[str, bytes]:
        """Fetches only what has changed since the last call."""
        tags = self._list(prefix)
        found = {key: old for key, old in self._fetched.items() if old[0] == tags.get(key, "")}

        def fetch(key: str) -> None:
            tag, content = self._get_tagged(key)
            if content is not None:
                found[key] = tag, content

        side_by_side(fetch, tags.keys() - found.keys())
        self._fetched = {key: new for key, new in found.items() if new[0]}
        return {key: content for key, (_, content) in found.items()}

    def get_file(self, key: str, path: Path) -> None:
        with _reaching(absent_is_normal=True), path.open("wb") as file:
            for chunk in self._files.get(key).stream(min_chunk_size=1 << 20):
                file.write(chunk)

    def keys(self, prefix: str) -> list[str]:
        return sorted(self._list(prefix))

    def put(self, key: str, content: bytes) -> None:
        with _reaching():
            self._writes.put(key, content, use_multipart=False)

    def put_files(self, files: Mapping[str, Path]) -> None:
        def put(key: str) -> None:
            part = max(_PART_BYTES, files[key].stat().st_size // _MOST_PARTS)
            with _reaching():
                self._files.put(key, files[key], chunk_size=part, max_concurrency=2)

        side_by_side(put, files)

    def replace(self, key: str, expected: bytes | None, content: bytes) -> bool:
        if expected is None:
            return self._put_if(key, content, "create")
        tag, found = self._get_tagged(key)
        return found == expected and self._put_if(key, content, {"e_tag": tag})

    def delete(self, *keys: str) -> None:
        if keys:
            with _reaching():
                self._files.delete(keys)

    def honours_conditions(self) -> bool:
        """Some servers and proxies take the headers and ignore them."""
        with _reaching():
            outdated = self._writes.put("probe", uuid.uuid4().bytes)["e_tag"]
        self.put("probe", uuid.uuid4().bytes)
        conditions: list[PutMode] = ["create", {"e_tag": outdated}]
        return bool(outdated) and not any(self._put_if("probe", b"-", c) for c in conditions)

    def _get_tagged(self, key: str) -> tuple[str | None, bytes | None]:
        try:
            with _reaching(absent_is_normal=True):
                found = self._reads.get(key)
                return found.meta["e_tag"], bytes(found.bytes())
        except FileNotFoundError:
            return None, None

    def _list(self, prefix: str) -> dict[str, str | None]:
        with _reaching():
            return {each["path"]: each["e_tag"] for each in self._reads.list(prefix).collect()}

    def _put_if(self, key: str, content: bytes, condition: "PutMode") -> bool:
        with _reaching():
            try:
                self._writes.put(key, content, mode=condition)
            except (exceptions.AlreadyExistsError, exceptions.PreconditionError):
                return False
        return True


def endpoint() -> str:
    return os.environ.get("AWS_ENDPOINT_URL") or os.environ.get("AWS_ENDPOINT") or ""


def _client(url: str, timeouts: "ClientConfig", retry_seconds: float) -> S3Store:
    return S3Store.from_url(
        url,
        client_options={**timeouts, "allow_http": endpoint().startswith("http://")},
        retry_config={"max_retries": 3, "retry_timeout": timedelta(seconds=retry_seconds)},
    )


@contextmanager
def _reaching(*, absent_is_normal: bool = False) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError as error:
        if absent_is_normal:
            raise
        raise StoreUnavailable("there is no such bucket", lasting=True) from error
    except (exceptions.PermissionDeniedError, exceptions.UnauthenticatedError) as error:
        reason = "it refuses the credentials; check the AWS_* variables and the bucket's policy"
        raise StoreUnavailable(reason, lasting=True) from error
    except exceptions.BaseError as error:
        summary = str(error).partition("\n\nDebug source")[0]
        raise StoreUnavailable(re.sub(r"\s+", " ", summary)[:500]) from error
