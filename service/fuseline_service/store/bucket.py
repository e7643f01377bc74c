"""A prefix of an S3 bucket, as an object store. The AWS_* variables say how to reach it."""

import os
import re
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, cast

from obstore import exceptions
from obstore.store import S3Store

from fuseline_service.store.objects import StoreUnavailable, side_by_side

if TYPE_CHECKING:
    from obstore import GetOptions, PutMode
    from obstore.store import ClientConfig

_PART_BYTES = 8 << 20
_MOST_PARTS = 9000  # S3 takes 10,000
# obstore reads these from AWS_* variables, but forgets them when it is given any client option.
_CLIENT_OPTIONS = (
    *("allow_http", "allow_invalid_certificates", "connect_timeout", "user_agent"),
    *("proxy_url", "proxy_ca_certificate", "proxy_excludes", "http1_only", "http2_only"),
    *("pool_idle_timeout", "pool_max_idle_per_host", "randomize_addresses"),
)
# Amazon redirects without saying where to, or refuses the signature, as other servers do.
_WRONG_REGION = re.compile(
    r"redirect without LOCATION|PermanentRedirect|IllegalLocationConstraint|InvalidRegion"
    r"|AuthorizationHeaderMalformed.*region",
    re.DOTALL,
)
# obstore counts this from a request's start. It is just under the time for which a transfer may
# be silent, so a part that is reset is sent again, and one that hangs is not.
_TRANSFER_RETRY_SECONDS = 59


class ObjectBucket:
    def __init__(self, url: str) -> None:
        with _reaching():
            self._reads = _client(url, {"timeout": "5s"}, retry_seconds=1)
            # SeaweedFS makes the loser of a race for a key wait 2 s, each time that it loses.
            self._writes = _client(url, {"timeout": "30s"}, retry_seconds=1)
            self._files = _client(
                url, {"timeout": "1d", "read_timeout": "60s"}, _TRANSFER_RETRY_SECONDS
            )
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
        """A download that breaks goes on from there, for as long as each attempt adds to it."""
        rest: GetOptions = {}
        with _reaching(absent_is_normal=True), path.open("wb") as file:
            while True:
                start, found = file.tell(), self._files.get(key, options=rest)
                meta = found.meta
                try:
                    for chunk in found.stream(min_chunk_size=1 << 20):
                        file.write(chunk)
                    return
                except exceptions.GenericError:
                    if file.tell() == start:
                        raise
                rest = {"range": (file.tell(), meta["size"]), "if_match": meta["e_tag"]}

    def keys(self, prefix: str) -> list[str]:
        return sorted(self._list(prefix))

    def top_level(self) -> list[str]:
        with _reaching():
            found = self._reads.list_with_delimiter()
        names = [*found["common_prefixes"], *(each["path"] for each in found["objects"])]
        return sorted(filter(None, names))  # a console's "folder" is an object with no name

    def put(self, key: str, content: bytes) -> None:
        with _reaching():
            self._writes.put(key, content, use_multipart=False)

    def put_files(self, files: Mapping[str, Path]) -> None:
        def put(key: str) -> None:
            part = max(_PART_BYTES, files[key].stat().st_size // _MOST_PARTS)
            with _reaching():
                self._files.put(key, files[key], chunk_size=part, max_concurrency=2)

        side_by_side(put, files)

    def replace(
        self, key: str, expected: bytes | None, content: bytes, *, frees_room: bool = False
    ) -> bool:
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
    names = ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT")
    return next(filter(None, map(os.environ.get, names)), "")


def _client_options() -> "ClientConfig":
    options = {name: os.environ.get(f"AWS_{name.upper()}") for name in _CLIENT_OPTIONS}
    if endpoint().startswith("http://"):
        allowed = options["allow_http"] = options["allow_http"] or "true"
        if allowed.lower() in ("false", "0", "no", "n", "off"):
            raise StoreUnavailable("its endpoint is http://, which AWS_ALLOW_HTTP forbids")
    return cast("ClientConfig", {name: value for name, value in options.items() if value})


def _client(url: str, timeouts: "ClientConfig", retry_seconds: float) -> S3Store:
    return S3Store.from_url(
        url,
        client_options=_client_options() | timeouts,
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
        reason = re.sub(r"\s+", " ", summary)[:500]
        if _WRONG_REGION.search(summary):
            region = os.environ.get("AWS_REGION") or os.environ.get("AWS_DEFAULT_REGION")
            fault = f"the bucket is not in the region {region or 'us-east-1'}"
            reason = f"{fault}; set AWS_REGION to the bucket's ({reason})"
            raise StoreUnavailable(reason, lasting=True) from error
        raise StoreUnavailable(reason) from error
