"""The user's files, as blobs under their SHA-256."""

from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path

from fuseline_service.errors import ServiceError
from fuseline_service.store.folder import Folder
from fuseline_service.store.objects import Objects
from fuseline_service.store.records import UploadManifest, digest_of

BLOBS = "blobs"


class Blobs:
    """Content-addressed files in any object store."""

    def __init__(self, objects: Objects, prefix: str = BLOBS) -> None:
        self._objects = objects
        self._prefix = prefix

    def put_files(self, files: Mapping[str, Path]) -> None:
        """`files` is by digest. Existing blobs are written again, which mends damaged ones."""
        self._objects.put_files({self._key(digest): path for digest, path in files.items()})

    def put_listing(self, upload: UploadManifest) -> None:
        self._objects.put(self._key(upload.digest()), upload.encode())

    def get(self, digest: str) -> UploadManifest:
        listing = self._objects.get(self._key(digest))
        if listing is None or digest_of(listing) != digest:
            raise _damaged("list of files")
        return UploadManifest.model_validate_json(listing)

    def copy_out(self, digest: str, path: Path) -> None:
        self._check_out(self._objects.get_file, digest, path, "file")

    def keep_only(self, digests: set[str]) -> None:
        self._objects.delete(*set(self._objects.keys(self._prefix)) - set(map(self._key, digests)))

    def _check_out(
        self, get_file: Callable[[str, Path], None], digest: str, path: Path, role: str
    ) -> None:
        try:
            get_file(self._key(digest), path)
        except FileNotFoundError:
            raise _damaged(role) from None
        if digest_of(path) != digest:
            raise _damaged(role)

    def _key(self, digest: str) -> str:
        return f"{self._prefix}/{digest}"


class Uploads(Blobs):
    """Blobs in a local folder, from which builds and workers take their files."""

    def __init__(self, folder: Folder) -> None:
        super().__init__(folder)
        self._folder = folder

    def paths(self, upload: UploadManifest) -> dict[str, Path]:
        return {digest: self._folder.root / self._key(digest) for digest in upload.blobs()}

    def lacking(self, upload: UploadManifest) -> set[str]:
        """The blobs that are missing or damaged."""
        paths = self.paths(upload).items()
        return {digest for digest, path in paths if not path.exists() or digest_of(path) != digest}

    def check_whole(self, upload: UploadManifest) -> None:
        if self.lacking(upload):
            raise _damaged("file")

    def check_out_model(self, upload: UploadManifest, folder: Path, *, link: bool) -> Path:
        """Lay the model out with its data files. `link` is for a model that is `linkable`."""
        get_file = partial(self._get_file, link=link)
        taken = {location.partition("/")[0].lower() for location in upload.data}
        name = "model.onnx"
        while name in taken:
            name = f"_{name}"
        self._check_out(get_file, upload.model, folder / name, "model file")
        for location, digest in upload.data.items():
            self._check_out(get_file, digest, folder / location, f"data file {location!r}")
        return folder / name

    def check_out_samples(self, upload: UploadManifest, folder: Path) -> list[Path]:
        get_file = partial(self._get_file, link=True)
        paths = [folder / str(number) for number, _ in enumerate(upload.samples, 1)]
        for digest, path in zip(upload.samples, paths, strict=True):
            self._check_out(get_file, digest, path, f"sample {path.name}")
        return paths

    def check_out_companions(self, upload: UploadManifest, folder: Path) -> dict[str, Path]:
        get_file = partial(self._get_file, link=True)
        paths = {name: folder / str(number) for number, name in enumerate(upload.files)}
        for name, path in paths.items():
            self._check_out(get_file, upload.files[name], path, f"file {name!r}")
        return paths

    def _get_file(self, key: str, path: Path, *, link: bool) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        self._folder.get_file(key, path, link=link)


def _damaged(role: str) -> ServiceError:
    return ServiceError(
        "damaged_store", f"the stored {role} is missing or damaged; upload the model again"
    )
