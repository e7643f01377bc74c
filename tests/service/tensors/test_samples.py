import io
import zipfile

import numpy as np
import pytest

from fuseline_planner.contract.errors import InvalidSample
from fuseline_service.tensors.samples import read_sample


def saved(save, *arrays, **named):
    save(stream := io.BytesIO(), *arrays, **named)
    return stream.getvalue()


def zipped(name, content, method=zipfile.ZIP_STORED):
    with zipfile.ZipFile(stream := io.BytesIO(), "w", method) as archive:
        archive.writestr(name, content)
    return stream.getvalue()


def read(tmp_path, content):
    (tmp_path / "sample").write_bytes(content)
    return read_sample(tmp_path / "sample", 1)


ARRAY = saved(np.save, np.arange(99))


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_an_archive_gives_its_arrays_under_the_inputs_names(tmp_path, save):
    sample = read(tmp_path, saved(save, **{"a/b.0": np.arange(3), "text": np.array(["é"])}))
    assert {name: x.tolist() for name, x in sample.items()} == {"a/b.0": [0, 1, 2], "text": ["é"]}


def test_a_pickle_is_never_loaded(tmp_path):
    class Toucher:
        def __reduce__(self):
            return (tmp_path / "touched").touch, ()

    with pytest.raises(InvalidSample, match=r"'x\.npy' in it is a pickle"):
        read(tmp_path, saved(np.savez, x=np.array([Toucher()])))
    assert not (tmp_path / "touched").exists()


def test_an_archive_that_would_unpack_to_far_more_is_refused(tmp_path):
    content = bytearray(saved(np.savez_compressed, x=np.zeros(9)))
    size = content.rindex(b"PK\x01\x02") + 24  # of the member, unpacked, in the directory
    content[size : size + 4] = (3 << 30).to_bytes(4, "little")
    with pytest.raises(InvalidSample, match="grows by more than 256 MiB"):
        read(tmp_path, content)


FAULTS = {
    "one array with no name": ARRAY,
    r"'archive/data\.pkl' in it is not": zipped("archive/data.pkl", b"."),
    r"'x\.npy' in it is not": zipped("x.npy", ARRAY, zipfile.ZIP_BZIP2),
    "EOF": zipped("x.npy", ARRAY[:200]),
    "it is damaged": zipped("x.npy", ARRAY).replace(b"\x62\0\0\0\0", b"\x63\0\0\0\0"),
    "not a JSON object": b"[1]",
}


@pytest.mark.parametrize("said", FAULTS)
def test_a_file_that_is_no_sample_is_named(tmp_path, said):
    with pytest.raises(InvalidSample, match=rf"sample 1 must be .*{said}"):
        read(tmp_path, FAULTS[said])


@pytest.mark.parametrize(
    "content", [saved(np.savez, x=np.empty((10**9, 0))), b'{"x": {"shape": [0, 1e9], "data": []}}']
)
def test_huge_sizes_beside_a_zero_are_refused(tmp_path, content):
    with pytest.raises(InvalidSample, match="in sample 1, input 'x' is empty, but has the shape"):
        read(tmp_path, content)


def test_an_empty_cache_is_a_sample(tmp_path):
    assert read(tmp_path, saved(np.savez, past=np.empty((8, 32, 0, 128))))["past"].shape[3] == 128
