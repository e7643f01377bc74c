"""The ways in which a back end declines a problem."""

from typing import ClassVar, Literal


class SupportError(Exception):
    """The message is a sentence for the plan's reader."""

    code: ClassVar[Literal["unavailable", "invalid_config", "vectorization", "execution"]]


class Unavailable(SupportError):
    """No device, no kernel for the type, or a need that is past the device's limits."""

    code = "unavailable"


class InvalidConfig(SupportError):
    """The configuration does not suit the problem."""

    code = "invalid_config"


class Vectorization(SupportError):
    """An alignment or a stride rules out the kernel's vector accesses."""

    code = "vectorization"


class Execution(SupportError):
    """A supported kernel failed to compile or to run, which is a defect of ours."""

    code = "execution"
