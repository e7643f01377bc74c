"""A worker's entry point, which gives its loop access to the uploaded files in the store."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path

from numpy.typing import ArrayLike

from fuseline_service.processes.parent import Parent
from fuseline_service.store.folder import Folder
from fuseline_service.store.uploads import Uploads
from fuseline_service.tensors.samples import read_sample
from fuseline_service.worker.messages import Load


def _check_out_source(uploads: Uploads, load: Load) -> Path:
    upload = uploads.get(load.upload)
    return uploads.check_out_model(upload, Path(load.source), link=load.link_source)


def _first_sample(uploads: Uploads, load: Load) -> Mapping[str, ArrayLike]:
    paths = uploads.check_out_samples(uploads.get(load.upload), Path(f"{load.source}-samples"))
    return read_sample(paths[0], 1) if paths else {}


def main() -> None:
    parent = Parent()
    # ONNX Runtime is imported only now that this process would end with the service.
    from fuseline_service.worker.loop import load_and_serve

    load: Load = parent.receive(Load).message
    uploads = Uploads(Folder(Path(load.store)))
    source = partial(_check_out_source, uploads, load)
    load_and_serve(parent, load, source, partial(_first_sample, uploads, load))


if __name__ == "__main__":
    main()
