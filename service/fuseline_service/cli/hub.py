"""Downloads one model and its companion files from the Hugging Face hub, or finds them cached."""

import logging
import os
import sys
from collections.abc import Callable, Collection
from pathlib import Path, PurePosixPath

os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")

import huggingface_hub as hub
from huggingface_hub import errors
from huggingface_hub.utils import disable_progress_bars  # type: ignore[attr-defined]

from fuseline_service.cli.data_files import data_locations
from fuseline_service.cli.exports import ModelFiles, called_model, choose_model, companions_of
from fuseline_service.errors import ServiceError

log = logging.getLogger(__name__)

_ANSWER_SECONDS = 15
_WRONG_NAME = (
    errors.RepositoryNotFoundError,
    errors.RevisionNotFoundError,
    errors.HFValidationError,
)


def download(
    repo: str, revision: str | None, file: str | None, say: Callable[[str], None]
) -> ModelFiles:
    """Calls `say` for each file that it downloads. A terminal also shows progress bars."""
    if not sys.stderr.isatty():
        disable_progress_bars()
    try:
        info = hub.model_info(repo, revision=revision, timeout=_ANSWER_SECONDS)
    except _WRONG_NAME as error:
        raise _refused(repo, revision, error) from None
    except Exception as error:  # network errors have the classes of the hub's own HTTP library
        return _from_cache(repo, revision, file, error)

    def fetch(name: str) -> Path:
        if not isinstance(hub.try_to_load_from_cache(repo, name, revision=info.sha), str):
            say(f"downloading {name} of {repo}")
        try:
            return Path(hub.hf_hub_download(repo, name, revision=revision))
        except errors.GatedRepoError as error:
            raise _refused(repo, revision, error) from None
        except Exception as error:
            message = f"{name} of {repo} could not be downloaded ({_cause(error)}); try again"
            raise ServiceError("hub_unreachable", message) from None

    return _gathered(repo, [each.rfilename for each in info.siblings or ()], file, fetch)


def _gathered(
    repo: str, names: Collection[str], file: str | None, fetch: Callable[[str], Path]
) -> ModelFiles:
    name = choose_model(names, file, f"hf://{repo}")
    # The model comes after its companions, so a cache that has it has them too.
    companions = {key: fetch(own) for key, own in companions_of(name, names).items()}
    model = fetch(name)
    for location in data_locations(model):
        if (beside := str(PurePosixPath(name).parent / location)) in names:
            fetch(beside)
    return ModelFiles(model, companions)


def _from_cache(repo: str, revision: str | None, file: str | None, error: Exception) -> ModelFiles:
    try:
        # With no pattern, the library would want every file of the repository to be cached.
        folder = Path(
            hub.snapshot_download(repo, revision=revision, local_files_only=True, allow_patterns=[])
        )
    except errors.LocalEntryNotFoundError:
        folder = None
    names = [p.relative_to(folder).as_posix() for p in folder.rglob("*")] if folder else []
    models = sorted(name for name in names if name.endswith(".onnx"))
    # The only model in the cache may be one of many on the hub, such as a quantised one.
    if not (folder and (file in names if file else called_model(models))):
        remedy = "check the name and the network, or give a folder"
        if models:
            remedy += f" or a cached file, as in hf://{repo}/{models[0]}"
        raise ServiceError(
            "hub_unreachable",
            f"{repo} could not be fetched from the hub ({_cause(error)}), and the local cache lacks"
            f" {file or 'model.onnx'}; {remedy}",
        ) from None
    log.warning("using the cached copy of %s, as the hub did not answer (%s)", repo, _cause(error))
    return _gathered(repo, names, file, folder.joinpath)


def _refused(repo: str, revision: str | None, error: Exception) -> ServiceError:
    if isinstance(error, errors.RevisionNotFoundError):
        return ServiceError("invalid_request", f"{repo} has no revision {revision!r} on the hub")
    return ServiceError(
        "invalid_request",
        f"the hub has no model {repo} that you may read; check the name, and for a private or"
        " gated model set HF_TOKEN",
    )


def _cause(error: Exception) -> str:
    return (str(error).strip().partition("\n")[0] or type(error).__name__)[:200]
