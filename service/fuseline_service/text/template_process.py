"""The child that renders chat templates. They come with uploads, and may loop or grow at will."""

import resource
from functools import lru_cache

import psutil

from fuseline_planner.contract.chat import TemplateRefusal, compile_template
from fuseline_service.processes.frames import Failed
from fuseline_service.processes.parent import Parent
from fuseline_service.text.templates import MOST_CHARACTERS, Render, Rendered

_SPARE_BYTES = 256 << 20

_compiled = lru_cache(16)(compile_template)


def _render(job: Render) -> Rendered | Failed:
    variables = {"messages": job.messages, "add_generation_prompt": True, **job.special_tokens}
    variables |= {"tools": None, "documents": None}  # as transformers has them; some test for none
    pieces, length = [], 0
    try:
        for piece in _compiled(job.template).generate(variables):
            if (length := length + len(piece)) > 2 * MOST_CHARACTERS:
                raise MemoryError
            pieces.append(piece)
        return Rendered("".join(pieces).encode().decode())
    except TemplateRefusal as refusal:
        cause = f"refuses these messages: {str(refusal)[:500]}"
    except MemoryError:
        cause = "produces too much text for these messages"
    except Exception as error:
        cause = f"fails on these messages ({type(error).__name__}: {str(error)[:200]})"
    return Failed(
        "invalid_input", f"the model's chat template {cause}".encode(errors="replace").decode()
    )


def main() -> None:
    parent = Parent()
    limit = psutil.Process().memory_info().vms + _SPARE_BYTES
    resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
    parent.send(Rendered(""))  # it is ready
    while True:
        parent.send(_render(parent.receive(Render).message))


if __name__ == "__main__":
    main()
