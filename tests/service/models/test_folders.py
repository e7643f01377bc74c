import pytest

from fuseline_service.building.messages import DeviceInfo
from fuseline_service.errors import ServiceError
from fuseline_service.models.folders import read_config, read_folder

CPU = [DeviceInfo("cpu", "cpu", 0, "", "", "")]


def read(folder):
    return read_folder(folder, CPU, read_config(folder))


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "1").mkdir()
    (tmp_path / "1/model.onnx").touch()
    return tmp_path


@pytest.mark.parametrize("end", ["\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_a_config_may_come_from_another_system(folder, encoding, end):
    (folder / "config.pbtxt").write_text("# größer\nmax_batch_size: 8\n", encoding, newline=end)
    assert read(folder).config.fields == {"max_batch_size": 8}


def test_a_fault_in_a_long_line_keeps_its_reason(folder):
    (folder / "config.pbtxt").write_text('input { name: "x" } ' * 50 + "max_batch: 8")
    with pytest.raises(ServiceError, match=r'at 1:1001 .*no field named "max_batch"'):
        read(folder)


def test_a_model_does_not_serve_without_the_config_that_a_broken_link_stands_for(folder):
    (folder / "config.pbtxt").symlink_to("absent")
    with pytest.raises(FileNotFoundError, match=r"config\.pbtxt"):
        read(folder)


def test_a_missing_file_or_folder_is_explained(folder):
    (folder / "1/model.onnx").rename(folder / "1/resnet.onnx")
    with pytest.raises(ServiceError, match="set default_model_filename"):
        read(folder)
    (folder / "1/model.onnx").symlink_to("absent")
    with pytest.raises(ServiceError, match="a link that leads to no file"):
        read(folder)
    with pytest.raises(ServiceError, match="is gone"):
        read_folder(folder / "absent", CPU, None)
