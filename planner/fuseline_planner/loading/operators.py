"""Refuses operators that carry code, name files, or need a library that an upload can't bring."""

import onnx

from fuseline_kernels.operator import DOMAIN
from fuseline_planner.contract.errors import UnsupportedModel, quoted
from fuseline_planner.loading.functions import Functions, callee
from fuseline_planner.loading.walk import all_nodes

_DOMAINS = ("", "ai.onnx.ml", "com.microsoft")
# ONNX Runtime writes these when it saves a model in the memory layout of one machine.
_LAYOUT_DOMAINS = ("com.microsoft.nchwc", "com.ms.internal.nhwc")
# Each holds an accelerator's compiled program, or the path of one.
_PRECOMPILED = ("EPContext", "Snpe")


def check_operators(model: onnx.ModelProto, functions: Functions) -> None:
    for node in all_nodes(model):
        domain, operator, _ = called = callee(node)
        # The first three checks ignore local functions: ONNX Runtime prefers a kernel of that name.
        if domain == DOMAIN:  # its attributes are machine code, which only we may write
            raise UnsupportedModel(
                f"the model has operators of the domain '{DOMAIN}', so Fuseline has planned it "
                "already; upload the original model instead"
            )
        if operator in _PRECOMPILED:
            raise UnsupportedModel(
                f"the model has an {operator} node, which holds compiled code, and uploads are"
                " never run as code; upload the model that it was compiled from"
            )
        if domain in _LAYOUT_DOMAINS:
            raise UnsupportedModel(
                f"the model has operators of the domain '{domain}', so ONNX Runtime has optimised"
                " it for one machine; upload the original model instead"
            )
        if domain not in _DOMAINS and called not in functions:
            raise UnsupportedModel(
                f"the operator {quoted(operator)} is of the unknown domain {quoted(domain)}, and"
                " custom operators are not loaded; export the model with those of ai.onnx,"
                " ai.onnx.ml and com.microsoft"
            )
