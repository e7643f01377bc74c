"""The user's files, as blobs under their SHA-256."""

from collections.abc import Mapping
from pathlib import Path

from fuseline_service.errors import ServiceError
from fuseline_service.store.folder import Folder
from fuseline_service.store.records import Upload, digest_of


class Uploads:
    def __init__(self, objects: Folder) -> None:
        self._objects = objects

    def put(self, upload: Upload, files: Mapping[str, Path]) -> None:
        """`files` is by digest. Existing blobs are written again, which mends damaged ones."""
        for digest, path in files.items():
            self._objects.put_file(_key(digest), path)
        listing = upload.encode()
        self._objects.put(_key(digest_of(listing)), listing)

    def get(self, digest: str) -> Upload:
        listing = self._objects.get(_key(digest))
        if listing is None or digest_of(listing) != digest:
            raise _damaged("list of files")
        return Upload.model_validate_json(listing)

    def check_out_model(self, upload: Upload, folder: Path, *, link: bool) -> Path:
        """Lay the model out with its data files. `onnx.load` refuses links; ORT takes them."""
        taken = {location.partition("/")[0].lower() for location in upload.data}
        name = "model.onnx"
        while name in taken:
            name = f"_{name}"
        self._check_out(upload.model, folder / name, "model file", link)
        for location, digest in upload.data.items():
            self._check_out(digest, folder / location, f"data file {location!r}", link)
        return folder / name

    def check_out_samples(self, upload: Upload, folder: Path) -> list[Path]:
        paths = [folder / str(number) for number, _ in enumerate(upload.samples, 1)]
        for digest, path in zip(upload.samples, paths, strict=True):
            self._check_out(digest, path, f"sample {path.name}", link=True)
        return paths

    def keep_only(self, digests: set[str]) -> None:
        for key in set(self._objects.keys("blobs")) - set(map(_key, digests)):
            self._objects.delete(key)

    def _check_out(self, digest: str, path: Path, role: str, link: bool) -> None:
        try:
            self._objects.get_file(_key(digest), path, link=link)
        except FileNotFoundError:
            raise _damaged(role) from None
        if digest_of(path) != digest:
            raise _damaged(role)


def _key(digest: str) -> str:
    return f"blobs/{digest}"


def _damaged(role: str) -> ServiceError:
    return ServiceError(
        "damaged_store", f"the stored {role} is missing or damaged; upload the model again"
    )
