"""What counts against a worker's limits, and what a client is told when one is passed."""

from pathlib import Path

from fuseline_service.errors import ServiceError


def weight_bytes(built: Path) -> int:
    """About what a built model's weights take once they are loaded."""
    files = (path for path in built.rglob("*") if not path.name.startswith("source.onnx"))
    return sum(path.stat().st_size for path in files)


def out_of_memory(limit: int, *, loading: bool = False) -> ServiceError:
    what, remedy = (
        ("the model", "use a smaller one") if loading else ("the run", "send smaller inputs")
    )
    return ServiceError(
        "out_of_memory",
        f"{what} needs more than the {_amount(limit)} of memory that a worker may use; {remedy},"
        " or raise FUSELINE_MAX_WORKER_BYTES",
    )


def cache_too_large(size: int, limit: int) -> ServiceError:
    return ServiceError(
        "out_of_memory",
        f"the model and a key-value cache of {_amount(size)} need more than the {_amount(limit)} of"
        " memory that a worker may use; lower the option max_cache_bytes, or raise"
        " FUSELINE_MAX_WORKER_BYTES",
    )


def over_device_limit(limit: int, *, loading: bool = False) -> ServiceError:
    what, remedy = (
        ("the model", "use a smaller one") if loading else ("the run", "send smaller inputs")
    )
    return ServiceError(
        "out_of_memory",
        f"{what} needs more than the {_amount(limit)} of device memory that a worker may use;"
        f" {remedy}, or raise FUSELINE_MAX_DEVICE_BYTES",
    )


def device_full(device: int) -> ServiceError:
    return ServiceError(
        "out_of_memory",
        f"the run needs more device memory than cuda:{device} has free; send smaller inputs, or"
        " unload another model",
    )


def larger_than_the_card(needed: int, total: int) -> ServiceError:
    return ServiceError(
        "out_of_memory",
        f"the model needs about {needed >> 20:,} MiB of device memory, and the card has"
        f" {total >> 20:,} MiB; use a smaller model or a lower precision",
    )


def response_too_large(size: int, limit: int) -> ServiceError:
    return ServiceError(
        "response_too_large",
        f"the outputs come to {_amount(size)}, and the limit is {_amount(limit)}; send fewer rows,"
        " ask for fewer `outputs`, or raise FUSELINE_MAX_RESPONSE_BYTES",
    )


def _amount(size: int) -> str:
    return f"{size:,} bytes" if size % 2**20 else f"{size // 2**20:,} MiB"
