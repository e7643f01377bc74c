"""For tests of the store: uploads with text standing in for models, and a look at the results."""

from contextlib import suppress

import psutil

from fuseline_planner.contract.options import Options
from fuseline_service.store.records import BuildRecipe, UploadManifest, Version, digest_of


def files_of(folder, *contents):
    """An upload whose model is the first text and whose data are the others, with its files."""
    files = {}
    for content in contents:
        (path := folder / f"file-{content[:40]}").unlink(missing_ok=True)
        path.write_text(content)
        files[digest_of(path)] = path
    model, *data = files
    return UploadManifest(
        model=model, data={f"{n}.bin": digest for n, digest in enumerate(data)}
    ), files


def recipe(upload, **options):
    return BuildRecipe(upload=upload.digest(), options=Options(**options).given())


def version(upload=None, state="ready", **fields):
    return Version(recipe=recipe(upload or UploadManifest(model="0" * 64)), state=state, **fields)


def contents(folder):
    """Every file and folder below, with its bytes and the time of its last change."""
    return {
        path: (path.is_file() and path.read_bytes(), path.stat().st_mtime_ns)
        for path in (folder, *folder.rglob("*"))
    }


def children_in(service, module):
    """The service's children that run this module."""
    found = set()
    for child in service.children():
        with suppress(psutil.Error):
            if any(word.endswith(module) for word in child.cmdline()):
                found.add(child)
    return found
