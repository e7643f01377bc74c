"""Our .proto files, against the descriptors in tritonclient."""

import subprocess
import sys
from pathlib import Path

import pytest
from google.protobuf import text_format
from tritonclient.grpc import model_config_pb2, service_pb2

from fuseline_service import protocol
from fuseline_service.protocol.messages import POOL, message_class, to_dict

FOLDER = Path(protocol.__file__).parent
METHODS = list(POOL.FindServiceByName("inference.GRPCInferenceService").methods)


def wire_facts(message, found):
    """Of every field that can be reached from the message."""
    if message.full_name not in found:
        found[message.full_name] = fields = {}
        for field in message.fields:
            kind = field.message_type or field.enum_type
            values = field.enum_type and {v.name: v.number for v in field.enum_type.values}
            oneof = field.containing_oneof
            choice = oneof.name if oneof and not oneof.name.startswith("_") else None
            facts = field.number, field.type, field.is_repeated, kind and kind.full_name, choice
            fields[field.name] = (*facts, values)
            if field.message_type:
                wire_facts(field.message_type, found)
    return found


@pytest.mark.parametrize("ours", METHODS, ids=lambda method: method.name)
def test_a_method_takes_all_that_the_client_sends_and_answers_in_its_fields(ours):
    theirs = service_pb2.DESCRIPTOR.pool.FindMethodByName(ours.full_name)
    assert ours.client_streaming == theirs.client_streaming
    assert ours.server_streaming == theirs.server_streaming
    assert wire_facts(ours.input_type, {}) == wire_facts(theirs.input_type, {})
    read = wire_facts(theirs.output_type, {})
    for message, fields in wire_facts(ours.output_type, {}).items():
        assert fields.items() <= read[message].items()


def test_the_config_has_every_field_of_the_clients():
    ours = message_class("inference.ModelConfig").DESCRIPTOR
    assert wire_facts(ours, {}) == wire_facts(model_config_pb2.ModelConfig.DESCRIPTOR, {})


def test_the_descriptors_are_those_of_the_proto_files(tmp_path):
    flags = [f"--proto_path={FOLDER}", "--include_imports", f"--descriptor_set_out={tmp_path}/new"]
    files = ["health.proto", "inference.proto"]
    subprocess.run([sys.executable, "-m", "grpc_tools.protoc", *flags, *files], check=True)
    committed = (FOLDER / "descriptors.binpb").read_bytes()
    assert (tmp_path / "new").read_bytes() == committed, "run `make protocol`"


def test_a_message_becomes_plain_json():
    text = """max_batch_size: 0  input { dims: [-1, 3] data_type: TYPE_FP16 reshape {} }
        dynamic_batching { priority_queue_policy { key: 2 value { max_queue_size: 4 } } }"""
    assert to_dict(text_format.Parse(text, message_class("inference.ModelConfig")())) == {
        "max_batch_size": 0,
        "input": [{"data_type": "TYPE_FP16", "dims": [-1, 3], "reshape": {}}],
        "dynamic_batching": {"priority_queue_policy": {"2": {"max_queue_size": 4}}},
    }
