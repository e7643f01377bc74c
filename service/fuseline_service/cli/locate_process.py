"""The child that downloads and hashes the files of one `serve --model`."""

from fuseline_service.cli.data_files import data_files
from fuseline_service.cli.sources import Source
from fuseline_service.cli.startup import LocateJob
from fuseline_service.errors import ServiceError
from fuseline_service.models.startup import LocalUpload
from fuseline_service.processes.parent import Parent
from fuseline_service.store.records import UploadManifest, digest_of


def _locate(job: LocateJob, parent: Parent) -> LocalUpload:
    try:
        model, companions = Source.parse(job.source).locate(parent.report_stage)
        data = data_files(model)
        digests = {path: digest_of(path) for path in (model, *data.values(), *companions.values())}
    except OSError as error:
        message = f"{error.filename} can't be used: {error.strerror}"
        raise ServiceError("unusable_file", message) from None
    upload = UploadManifest(
        model=digests[model],
        data={name: digests[path] for name, path in sorted(data.items())},
        files={name: digests[path] for name, path in sorted(companions.items())},
    )
    return LocalUpload(upload.encode(), {digest: str(path) for path, digest in digests.items()})


def main() -> None:
    parent = Parent()
    parent.do_job(LocateJob, lambda job: _locate(job, parent))


if __name__ == "__main__":
    main()
