"""The HTTP client for a running service. Whatever goes wrong becomes a `ServiceError`."""

import ipaddress
from collections.abc import Iterable
from contextlib import suppress
from typing import Any, Self, TypeVar

import httpx
from pydantic import BaseModel, ValidationError

from fuseline_planner.contract.plan import Plan
from fuseline_service.api.schemas import Error, ModelList, ModelView
from fuseline_service.errors import ServiceError
from fuseline_service.store.records import check_name

Body = TypeVar("Body", bound=BaseModel)

_PROMPT = httpx.Timeout(60, connect=10)
# A change is answered once the store has it, which for gigabytes on an object store takes long.
_PATIENT = httpx.Timeout(3600, connect=10)


class Client:
    def __init__(self, url: str, key: str | None) -> None:
        base = _parse(url)
        self.address = str(base.copy_with(userinfo=b"")).rstrip("/")
        self._http = httpx.Client(
            base_url=base,
            headers=_authorization(key),
            timeout=_PROMPT,
            trust_env=not _is_loopback(base.host),  # a proxy's loopback is not ours
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._http.close()

    def models(self) -> ModelList:
        return self._read(ModelList, self._ask("GET", "models"))

    def model(self, name: str, version: int | None) -> ModelView:
        return self._read(ModelView, self._ask("GET", _path(name, version)))

    def plan(self, name: str, version: int) -> Plan:
        return self._read(Plan, self._ask("GET", _path(name, version, "/plan")))

    def check_key(self) -> None:
        """Posts an empty form, since httpx would send a whole upload before it read a refusal."""
        try:
            self._ask("POST", "models", headers={"Content-Type": "multipart/form-data"})
        except ServiceError as error:
            if error.code == "unauthorized":
                raise

    def upload(self, content: Iterable[bytes], headers: dict[str, str]) -> ModelView:
        """Returns once the files are stored, without waiting for the build."""
        path = "models?wait=false"
        response = self._ask("POST", path, content=content, headers=headers, timeout=_PATIENT)
        return self._read(ModelView, response)

    def delete(self, name: str, version: int | None) -> None:
        self._ask("DELETE", _path(name, version), timeout=_PATIENT)

    def _ask(self, method: str, path: str, **request: Any) -> httpx.Response:
        try:
            response = self._http.request(method, path, **request)
        except httpx.HTTPError as error:
            cause = (str(error) or type(error).__name__)[:200]
            raise ServiceError(
                "no_service",
                f"no answer came from {self.address} ({cause}); check that `fuseline serve` runs"
                " there, or give its address by --url or FUSELINE_URL",
            ) from None
        if response.is_success:
            return response
        refusal = self._read(Error, response)
        if refusal.code == "unauthorized":
            raise ServiceError(refusal.code, self._about_the_key(method))
        raise ServiceError(refusal.code, refusal.error)

    def _read(self, body: type[Body], response: httpx.Response) -> Body:
        with suppress(ValidationError):
            return body.model_validate_json(response.content)
        answer = f"{response.status_code} {response.reason_phrase[:60]}"
        if response.has_redirect_location:  # not followed, or the key could go elsewhere
            answer += f", to {response.headers['location'][:200]}"
        raise ServiceError(
            "no_service",
            f"{self.address} answered, but not as Fuseline does ({answer}); check --url or"
            " FUSELINE_URL, and any proxy on the way",
        )

    def _about_the_key(self, method: str) -> str:
        fault = "refused the key" if "authorization" in self._http.headers else "needs a key"
        remedy = (
            "give one by --key, FUSELINE_ADMIN_KEY or FUSELINE_INFER_KEY"
            if method == "GET"
            else "give its admin key by --key or FUSELINE_ADMIN_KEY"
        )
        return f"{self.address} {fault}; {remedy}"


def _path(name: str, version: int | None, tail: str = "") -> str:
    """A name that passes the check has nothing in it that could lead to another route."""
    return f"models/{check_name(name)}{tail}{'' if version is None else f'?version={version}'}"


def _parse(url: str) -> httpx.URL:
    with suppress(httpx.InvalidURL, UnicodeError):
        base = httpx.URL(url if "://" in url else f"http://{url}")
        base.host.encode("idna")  # as the look-up will
        is_web = base.scheme in ("http", "https") and 0 <= (base.port or 0) < 1 << 16
        if is_web and base.host and not base.query:
            return base
    message = f"{url!r} is not a valid address; give one such as http://127.0.0.1:8000"
    raise ServiceError("invalid_setting", message)


def _authorization(key: str | None) -> dict[bytes, bytes]:
    if not (key := (key or "").strip()):
        return {}
    if not key.isprintable():
        raise ServiceError("invalid_setting", "the key has a line break or a control character")
    return {b"Authorization": f"Bearer {key}".encode()}


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
