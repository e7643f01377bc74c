"""A child for the tests of jobs, which ends in the way that its job names."""

import os
import threading

from fuseline_service.errors import ServiceError
from fuseline_service.processes.frames import Message
from fuseline_service.processes.parent import Parent


class Text(Message, frozen=True):
    text: str


def work(job, parent):
    parent.report_stage("working")
    match job.text:
        case "refuse":
            raise ServiceError("invalid_input", "it is refused")
        case "exit":
            os._exit(7)
        case "hang":
            threading.Event().wait()
    return Text(job.text.upper())


if __name__ == "__main__":
    parent = Parent()
    parent.do_job(Text, lambda job: work(job, parent))
