"""What a client is told when its request passes one of a worker's limits."""

from fuseline_service.errors import ServiceError


def out_of_memory(limit: int, *, loading: bool = False) -> ServiceError:
    what, remedy = ("the model", "use a smaller one") if loading else ("the run", "send less")
    return ServiceError(
        "out_of_memory",
        f"{what} needs more than the {_amount(limit)} of memory that a worker may use; {remedy},"
        " or raise FUSELINE_MAX_WORKER_BYTES",
    )


def response_too_large(size: int, limit: int) -> ServiceError:
    return ServiceError(
        "response_too_large",
        f"the outputs come to {_amount(size)}, and the limit is {_amount(limit)}; send fewer rows,"
        " ask for fewer `outputs`, or raise FUSELINE_MAX_RESPONSE_BYTES",
    )


def _amount(size: int) -> str:
    return f"{size:,} bytes" if size % 2**20 else f"{size // 2**20:,} MiB"
