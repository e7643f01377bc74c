"""Runs programs through real ONNX Runtime."""

import numpy as np
import onnxruntime as ort
from onnx import helper, numpy_helper

from fuseline_kernels import library_path, operator


def _value(name, tensor):
    element_type = helper.np_dtype_to_tensor_dtype(np.dtype(tensor.dtype))
    return helper.make_tensor_value_info(name, element_type, None)


def load(program, packed=(), *, threads=2, attributes=None, providers=("CPUExecutionProvider",)):
    """A function from the program's inputs and witnesses to its outputs.

    The graph declares no shapes, so only our operator checks them.
    """
    op_type, encoded = operator.encode(program)
    encoded = attributes or encoded
    fed = [_value(f"x{i}", each) for i, each in enumerate((*program.inputs, *program.witnesses))]
    weights = [numpy_helper.from_array(array, f"w{i}") for i, array in enumerate(packed)]
    outputs = [_value(f"y{i}", each) for i, each in enumerate(program.outputs)]
    operands = [*fed[: len(program.inputs)], *weights, *fed[len(program.inputs) :]]
    node = helper.make_node(
        op_type,
        [each.name for each in operands],
        [each.name for each in outputs],
        domain=operator.DOMAIN,
        words=encoded["words"],
        bytes=numpy_helper.from_array(encoded["bytes"]),
    )
    model = helper.make_model(
        helper.make_graph([node], "program", fed, outputs, weights),
        opset_imports=[
            helper.make_opsetid("", 21),
            helper.make_opsetid(operator.DOMAIN, operator.VERSION),
        ],
        ir_version=10,
    )
    options = ort.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 4
    options.enable_cpu_mem_arena = False  # so that AddressSanitizer sees where each tensor ends
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    options.register_custom_ops_library(library_path())
    session = ort.InferenceSession(model.SerializeToString(), options, list(providers))
    return lambda *arrays: session.run(None, {f"x{i}": array for i, array in enumerate(arrays)})
