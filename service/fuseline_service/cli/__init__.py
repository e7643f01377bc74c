"""The `fuseline` command. Each sub-command imports what it needs, so that --help is quick."""

import io
import sys

import typer

from fuseline_planner.contract.errors import ClientError
from fuseline_service.cli import bench, delete, doctor, exits, models, plan, serve, upload
from fuseline_service.errors import ServiceError

app = typer.Typer(
    help="Serve ONNX models on fused kernels that are verified before they serve.",
    epilog="Example: fuseline plan model.onnx",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

app.command(epilog=serve.EXAMPLE)(serve.serve)  # its log is the place for a bug's traceback
app.command(epilog=upload.EXAMPLE)(exits.without_tracebacks(upload.upload))
app.command(epilog=models.EXAMPLE)(exits.without_tracebacks(models.models))
app.command(epilog=delete.EXAMPLE)(exits.without_tracebacks(delete.delete))
app.command(epilog=plan.EXAMPLE)(exits.without_tracebacks(plan.plan))
app.command(epilog=bench.EXAMPLE)(exits.without_tracebacks(bench.bench))
app.command(epilog=doctor.EXAMPLE)(exits.without_tracebacks(doctor.doctor))


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # names come in any script
    try:
        app(prog_name="fuseline")
    except (ServiceError, ClientError) as error:
        exits.fail(error.code, str(error))
    except OSError as error:
        exits.fail("unusable_file", f"{error.filename or 'a file'} can't be used: {error.strerror}")
