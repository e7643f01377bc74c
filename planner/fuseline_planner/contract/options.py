"""The policy that a client sets for one upload."""

from collections.abc import Collection, Mapping
from difflib import get_close_matches
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator, model_validator

from fuseline_planner.contract.engines import ENGINE_NAMES
from fuseline_planner.contract.errors import InvalidOptions, quoted
from fuseline_planner.contract.stable_json import stable_json

# Released hashes include these options, in this order, even at their defaults. Never add to them.
_FIRST_OPTIONS = (
    "tuning",
    "precision",
    "tolerance",
    "max_workspace_bytes",
    "require_deterministic",
    "allow_recompute",
    "disabled_engines",
    "batching",
    "padding",
)


def _refuse_unknown(names: Collection[str], known: Collection[str], kind: str) -> None:
    for name in names:
        if name not in known:
            nearest = get_close_matches(name[:200].lower(), known, n=1)
            hint = f"did you mean '{nearest[0]}'?" if nearest else f"use {', '.join(known)}"
            raise ValueError(f"there is no {kind} {quoted(name)}; {hint}")


class Options(BaseModel):
    # A new option goes last, and its default must mean what was done before it existed.
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    tuning: Literal["measure", "off"] = "measure"
    precision: Literal["auto", "fp32", "fp16", "bf16", "int8"] = "auto"
    tolerance: float | None = Field(None, gt=0, lt=1, strict=True)
    max_workspace_bytes: int = Field(0, ge=0, strict=True)
    require_deterministic: bool = Field(True, strict=True)
    allow_recompute: bool = Field(True, strict=True)
    disabled_engines: tuple[str, ...] = ()
    batching: Literal["auto", "off"] = "auto"
    padding: Literal["keep", "skip", "auto"] = "keep"
    pooling: Literal["mean", "cls", "last", "max"] | None = None
    max_cache_bytes: int | None = Field(None, gt=0, strict=True)

    @classmethod
    def parse(cls, given: str | bytes | Mapping[str, Any] | None) -> Self:
        """Read a client's JSON, or raise `InvalidOptions`."""
        try:
            if isinstance(given, str | bytes):
                return cls.model_validate_json(given.strip() or "{}")
            return cls.model_validate({} if given is None else given)
        except ValidationError as error:
            faults = [
                ": ".join([*map(str, fault["loc"][:1]), fault["msg"].removeprefix("Value error, ")])
                for fault in error.errors()
            ]
            raise InvalidOptions(f"invalid options: {'; '.join(faults)}") from None

    def given(self) -> dict[str, Any]:
        """The options that the client named, as JSON values. A store keeps only these."""
        return self.model_dump(mode="json", exclude_unset=True)

    def for_upload(self, *, has_companions: bool) -> Self:
        """With companion files, `padding` is "auto" unless the client named it."""
        return self.parse({"padding": "auto"} | self.given()) if has_companions else self

    def canonical(self) -> str:
        """The text to hash: equal for equal options, whichever release reads them."""
        return stable_json(self, _FIRST_OPTIONS)

    def check_target(self, kind: Literal["cpu", "cuda"]) -> None:
        if kind == "cpu" and self.precision in ("fp16", "bf16"):
            raise InvalidOptions(
                f"precision '{self.precision}' needs a CUDA device;"
                " on the CPU use 'auto', 'fp32' or 'int8'"
            )

    @model_validator(mode="before")
    @classmethod
    def _known_names(cls, given: object) -> object:
        if isinstance(given, Mapping):
            _refuse_unknown([str(name) for name in given], list(cls.model_fields), "option")
        return given

    @field_validator("disabled_engines")
    @classmethod
    def _known_engines(cls, names: tuple[str, ...]) -> tuple[str, ...]:
        _refuse_unknown(names, sorted(ENGINE_NAMES), "engine")
        return tuple(sorted(set(names)))
