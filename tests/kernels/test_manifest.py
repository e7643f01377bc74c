import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import fuseline_kernels
from fuseline_kernels import manifest

SMALLEST = 'edition = 2\n[library]\nsources = ["a.cpp"]\n'
KERNEL = SMALLEST + (
    '[kernels.k]\nbackend = "cuda"\nproblem = "norm"\nimplementation = "k:K"\nsources = ["k.py"]\n'
)


def test_a_kernel_is_read_with_defaults_for_what_it_leaves_out():
    kernel = manifest.parse(KERNEL + "capabilities = [80, 90]").kernels["k"]
    assert kernel == manifest.KernelEntry("cuda", "norm", "k:K", ("k.py",), capabilities=(80, 90))


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("colour = 1\n" + SMALLEST, "build.toml has the unknown key 'colour'"),
        (SMALLEST + "flag = []", "library has the unknown key 'flag'"),
        (KERNEL + "flag = []", "kernels.k has the unknown key 'flag'"),
        (SMALLEST.replace("2", "3"), "edition 3, but this release reads 2"),
        (KERNEL.replace("cuda", "metal"), "unknown back end 'metal'"),
        (KERNEL + 'capabilities = ["90"]', "must be a list of int"),
        (SMALLEST + '[kernels.k]\nbackend = "cpu"', "kernels.k lacks the key 'problem'"),
        (KERNEL.replace('"norm"', "[]"), "kernels.k.problem must be a string"),
        ("edition = 2", "library must be a table"),
    ],
)
def test_a_wrong_manifest_is_refused_with_the_place(text, complaint):
    with pytest.raises(manifest.ManifestError, match=complaint):
        manifest.parse(text)


def test_every_listed_file_exists_and_every_native_source_is_listed():
    root, catalogue = Path(__file__).parents[2] / "kernels", manifest.load()
    listed = {*catalogue.library.sources}
    for kernel in catalogue.kernels.values():
        listed |= {*kernel.sources, *kernel.dependencies}
    assert [name for name in listed if not (root / name).is_file()] == []
    unlisted = {
        path.name for path in root.rglob("*.cpp") if str(path.relative_to(root)) not in listed
    }
    assert unlisted == {"check_api.cpp", "table.cpp"}


def run_python(code, folder):
    # Without -S, an editable install's import hook would find the source tree before a copy.
    command = [sys.executable, *["-S"] * (folder / "fuseline_kernels").exists(), "-c", code]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    return done.stdout + done.stderr


@pytest.fixture
def installed(tmp_path):
    """A copy of the package, laid out as a wheel has it."""
    package = tmp_path / "fuseline_kernels"
    shutil.copytree(Path(manifest.__file__).parent, package)
    shutil.copy(fuseline_kernels.library_path(), package)
    shutil.copy(manifest.path(), package)
    return package


def test_the_kernel_build_follows_the_content_and_not_the_place(installed):
    code = "from fuseline_kernels import manifest; print(manifest.kernel_build(), end='')"
    digests = [run_python(code, installed.parent)]
    assert digests == [manifest.kernel_build()]
    for name in ("build.toml", "libfuseline.so", "cpu/packing.py"):
        with (installed / name).open("a") as file:
            file.write("\n")
        digests.append(run_python(code, installed.parent))
    assert len(set(digests)) == 4
    assert {len(digest) for digest in digests} == {64}


def test_a_missing_library_says_how_to_build_it(installed):
    (installed / "libfuseline.so").unlink()
    code = "import fuseline_kernels; fuseline_kernels.library_path()"
    assert "Run `pip install .`" in run_python(code, installed.parent)


def test_finding_the_library_imports_nothing_heavy(tmp_path):
    code = "import sys, fuseline_kernels.manifest; print({'numpy', 'onnx'} & set(sys.modules))"
    assert run_python(code, tmp_path) == "set()\n"
