"""What a model's owner can do about a fallback or a near miss. Backticks mark code."""

import re

_RIGHT = "ONNX Runtime runs these nodes, and the answers are right."
_DEFECT = (
    "This is a defect in Fuseline. It was caught, so your answers are right. Please report it,"
    " with this plan and what `fuseline doctor` prints."
)
_REFUSED = r"\b(?:not|no|for) "  # before the type that a kernel refuses, not those that it takes

# One code has several causes, which the message tells apart. The first row that fits applies.
_FALLBACKS = (
    ("unavailable", "can't be verified", "Give a `sample` that the model can run."),
    ("unavailable", r"fuseline\[cuda\]", "Install `fuseline[cuda]`, and plan the model again."),
    ("unavailable", f"{_REFUSED}float64", f"{_RIGHT} To have them fused, export in fp32."),
    (
        "unavailable",
        f"{_REFUSED}b?float16",
        f"{_RIGHT} This kernel lacks half precision; to have them fused, export them in fp32.",
    ),
    (
        "unavailable",
        "padding depends on",
        f"{_RIGHT} To have them fused, export with a fixed height and width, or explicit `pads`.",
    ),
    ("unavailable", "", f"{_RIGHT} No option changes that: no kernel covers this case here."),
    (
        "invalid_config",
        "",
        f"{_RIGHT} A stored configuration may no longer suit the kernel; replan to tune it afresh.",
    ),
    (
        "vectorization",
        "",
        f"{_RIGHT} To have them fused, export them with each row contiguous along the last axis.",
    ),
    ("policy", "disabled_engines", "Upload or replan without this engine in `disabled_engines`."),
    (
        "policy",
        "allow_recompute",
        "Upload or replan with `allow_recompute` on, or export without that output.",
    ),
    (
        "policy",
        "require_deterministic",
        "If the last bits may vary between runs, turn `require_deterministic` off.",
    ),
    (
        "policy",
        "max_workspace_bytes",
        "Upload or replan with a larger `max_workspace_bytes`, or 0 for no limit.",
    ),
    ("policy", "", "Upload or replan without the option that rules it out."),
    # Samples set the shapes that the whole model is timed at, but not those of one partition.
    (
        "slower",
        "whole model",
        "There is nothing to do: the faster version serves. If your requests have other shapes"
        " than those"
        " timed, give one as a `sample`.",
    ),
    ("slower", "", "There is nothing to do: the faster version serves."),
    (
        "accuracy",
        "",
        "If you can accept that error, give a larger `tolerance`. If you asked for a reduced"
        " `precision`, ask for a higher one.",
    ),
)

_NEAR_MISSES = (
    (
        "",
        r"com\.microsoft",
        "ONNX Runtime runs its own fused operator here. To have our kernels tried, upload the"
        " model as it was before ONNX Runtime's optimizer rewrote it.",
    ),
    ("", "needs it fixed", "To have it fused, export with that size fixed."),
    (
        "",
        "needed outside",
        "If that intermediate is an output that you do not use, export without it.",
    ),
    (
        "grouped_moe",
        "gathered weights",
        'From transformers, `experts_implementation="batched_mm"` exports a form that is fused.',
    ),
    ("", "", "If the model is meant to work this way, there is nothing to do."),
)


def fallback_advice(code: str, message: str) -> str:
    fitting = (text for of, cause, text in _FALLBACKS if of == code and re.search(cause, message))
    return next(fitting, _DEFECT)


def near_miss_advice(engine: str, message: str) -> str:
    fitting = (
        text for of, cause, text in _NEAR_MISSES if of in ("", engine) and re.search(cause, message)
    )
    return f"The answers are right. {next(fitting)}"
