import asyncio

import psutil
import pytest

from fuseline_service.errors import ServiceError
from fuseline_service.processes.jobs import JobCrashed, JobTimedOut, JobTooLarge, start_job
from tests.service.harness import ROOT
from tests.service.processes.job_child import Text


def run(text, seconds=None, **arguments):
    async def job():
        module, environment = "tests.service.processes.job_child", {"PYTHONPATH": str(ROOT)}
        async with start_job(module, Text(text), environment=environment, **arguments) as child:
            return await child.receive(Text, seconds)

    return asyncio.run(job())


@pytest.mark.parametrize("max_bytes", [None, 1 << 40])
def test_a_job_reports_its_stages_and_then_its_result(max_bytes):
    stages = []
    assert run("done", on_stage=stages.append, max_bytes=max_bytes) == Text("DONE")
    assert stages == ["working"]


@pytest.mark.parametrize(
    ("text", "limits", "kind", "said"),
    [
        ("refuse", {}, ServiceError, "it is refused"),
        ("exit", {}, JobCrashed, "crashed (exit status 7)"),
        ("hang", {"seconds": 0.2}, JobTimedOut, "did not end in 0.2 s"),
        ("hang", {"seconds": 0.2, "max_bytes": 1 << 40}, JobTimedOut, "did not end in 0.2 s"),
        ("hang", {"max_bytes": 4 << 20}, JobTooLarge, "needed more than 4 MiB of memory"),
    ],
)
def test_a_job_without_a_result_says_why_and_leaves_no_process(text, limits, kind, said):
    before = set(psutil.Process().children())
    with pytest.raises(kind) as caught:
        run(text, **limits)
    assert str(caught.value) == said
    assert set(psutil.Process().children()) <= before
