"""Running sums, with which RoBERTa and its like number the tokens that are not padding."""

from collections.abc import Iterator

from fuseline_kernels.cuda.calls import Count, TritonArgument, TritonCall
from fuseline_kernels.cuda.templates.template import Config, KernelTemplate, Schedule
from fuseline_kernels.extents import product
from fuseline_kernels.problems.pooling import Scan
from fuseline_kernels.support import Unavailable


class ScanTemplate(KernelTemplate[Scan]):
    def declare(self) -> None:
        if (dtype := self.inputs[0].dtype).kind != "i":
            raise Unavailable(f"there is no CUDA kernel for the running sums of {dtype.name}")

    def configs(self, rows: int | None) -> list[Config]:
        return [{"block": 512}]

    def calls(self, config: Config, schedule: Schedule) -> Iterator[TritonCall]:
        *outer, length = self.inputs[0].shape
        arguments: dict[str, TritonArgument] = {
            "x": self.input(0),
            "out": self.output(0),
            "length": Count(length),
            "BLOCK": config["block"],
        }
        yield TritonCall("scan.scan", (product(outer),), arguments)
