"""The keys that guard the service, and the one that it makes for itself."""

import hashlib
import hmac
import ipaddress
import logging
import os
import secrets
from dataclasses import dataclass
from pathlib import Path

from fuseline_service.errors import ServiceError
from fuseline_service.settings import Settings

log = logging.getLogger(__name__)


class Key:
    """Keeps only the key's digest, so that neither a timing attack nor a repr can reveal it."""

    def __init__(self, text: str) -> None:
        self._digest = hashlib.sha256(text.encode()).digest()

    def matches(self, offered: bytes) -> bool:
        return hmac.compare_digest(self._digest, hashlib.sha256(offered).digest())


@dataclass(frozen=True)
class Keys:
    admin: Key | None
    infer: Key | None
    loopback: bool  # only this machine can reach the service

    def guard(self, *, changes: bool) -> bool:
        """Whether a request needs a key."""
        return (self.admin if changes else self.infer) is not None

    def refusal(self, authorization: str, *, changes: bool) -> ServiceError | None:
        """For a request that needs a key. `authorization` is the header of that name."""
        wanted = "the admin key" if changes else "the inference key or the admin key"
        scheme, _, token = authorization.partition(" ")
        offered = token.strip().encode("latin-1", "replace") if scheme.lower() == "bearer" else b""
        if not offered:
            remedy = "send it as the header `Authorization: Bearer KEY`"
            return ServiceError("unauthorized", f"this request needs {wanted}; {remedy}")
        if any(key and key.matches(offered) for key in (self.admin, not changes and self.infer)):
            return None
        return ServiceError("unauthorized", f"the key that was sent is not {wanted}")


def choose_keys(settings: Settings, address: str) -> Keys:
    """`address` is the one that the socket is bound to, whatever name was given for it."""
    for variable in ("FUSELINE_ADMIN_KEY", "FUSELINE_INFER_KEY"):
        os.environ.pop(variable, None)  # children run other people's models
    loopback = ipaddress.ip_address(address).is_loopback
    admin, infer = (
        Key(given.get_secret_value()) if given else None
        for given in (settings.admin_key, settings.infer_key)
    )
    if settings.no_auth and (admin or infer):
        raise ServiceError("invalid_setting", "--no-auth contradicts a key; leave one of them out")
    if settings.no_auth and not loopback:
        log.warning("there is no key, so whoever reaches the port can upload and delete models")
    # Guarding reads would mean nothing if anyone could change the models.
    if not (admin or settings.no_auth) and (infer or not loopback):
        admin = Key(_kept_or_made(settings.data_dir / "admin-key"))
    return Keys(admin, infer, loopback)


def _kept_or_made(path: Path) -> str:
    try:
        if path.exists() and (kept := path.read_text(errors="replace").strip()):
            log.info("changes need the admin key in %s", path)
            return kept
        made, partial = secrets.token_urlsafe(32), path.with_suffix(".partial")
        partial.touch(0o600)
        with partial.open("w") as file:
            print(made, file=file, flush=True)
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        message = f"can't keep an admin key in {path}: {error.strerror}; give --admin-key"
        raise ServiceError("invalid_setting", message) from None
    # To standard output, since the log goes to standard error.
    print(f"Made an admin key, which is shown only now and is kept in {path}:\n{made}", flush=True)
    return made
