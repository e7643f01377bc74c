#!/usr/bin/env bash
# Runs the CPU kernel tests on another build of the library, made under build/:
#
#   asan   under AddressSanitizer and UndefinedBehaviorSanitizer; needs GCC
#   neon   for Arm, under QEMU; on x86-64 Linux, with micromamba to fetch the tools and an Arm Python
#   vnni   the integer kernels, with VNNI's dot product as plain arithmetic; needs GCC and AVX2
#
# Further arguments go to pytest, in place of the tests that the build usually runs.
set -euo pipefail
cd "$(dirname "$0")/../../.."
export ORT_DISABLE_TELEMETRY=1
kind=${1:?usage: other_build.sh asan|neon|vnni [PYTEST-ARGUMENTS]}
python=$(command -v "${PYTHON:-$PWD/.venv/bin/python}")
work=$PWD/build/$kind
sources=kernels
tests=(tests/kernels/test_operator.py tests/kernels/cpu)
workers=()
# Without the second flag, GCC at -O1 fuses no multiply-add, and tests that compare bits fail.
quick="-O1 -fexpensive-optimizations"
mkdir -p "$work"

conda_environment() {
    [ -d "$work/$1/conda-meta" ] || micromamba create --yes --quiet --prefix "$work/$1" \
        --override-channels --channel conda-forge "${@:2}"
}

case $kind in
asan)
    options=(-DCMAKE_CXX_COMPILER=g++ -DCMAKE_BUILD_TYPE=None
        "-DCMAKE_CXX_FLAGS=$quick -g1 -fsanitize=address,undefined -fno-sanitize-recover=all")
    # That test reads the loops of the optimised build, which the sanitizers change.
    tests+=(--ignore tests/kernels/cpu/test_machine_code.py)
    preload="$(g++ -print-file-name=libasan.so) $(g++ -print-file-name=libstdc++.so)"
    runner=(env ASAN_OPTIONS=detect_leaks=0 "LD_PRELOAD=$preload" "$python" -S)
    packages=$("$python" -c 'import sysconfig; print(sysconfig.get_path("platlib"))')
    # Workers that -n starts would lack -S, and import the installed library, with no sanitizer.
    workers=(--dist worksteal --max-worker-restart 0 --tx "2*popen//python='$python' -S")
    ;;
neon)
    conda_environment tools gxx_linux-aarch64 qemu-execve-aarch64 'sysroot_linux-aarch64>=2.28'
    conda_environment arm --platform linux-aarch64 python=3.12 libstdcxx
    packages=$work/packages
    [ -d "$packages" ] || "$python" -m pip install --quiet --no-compile --target "$packages" \
        --python-version 3.12 --platform manylinux_2_28_aarch64 --platform manylinux2014_aarch64 \
        --only-binary :all: --constraint constraints.txt ml_dtypes numpy onnx onnxruntime pytest
    triple=aarch64-conda-linux-gnu
    options=(-DCMAKE_SYSTEM_NAME=Linux -DCMAKE_SYSTEM_PROCESSOR=aarch64
        "-DCMAKE_CXX_COMPILER=$work/tools/bin/$triple-g++")
    runner=("$work/tools/bin/qemu-execve-aarch64" -cpu neoverse-n1
        -L "$work/tools/$triple/sysroot"
        "$work/arm/bin/python3.12" -S)
    ;;
vnni)
    sources=$work/kernels
    mkdir -p "$sources"
    cp -Rp kernels/native kernels/fuseline_kernels "$sources"
    # The manifest's tables are paragraphs. The kernels that VNNI does not change are left out.
    awk -v RS= -v ORS='\n\n' '!/^\[kernels\./ || /integer_products = true/' kernels/build.toml |
        sed -E 's/"-mavx(512)?vnni"/"-DPLAIN_AVX\1VNNI"/' >"$sources/build.toml"
    options=(-DCMAKE_CXX_COMPILER=g++ -DCMAKE_BUILD_TYPE=None
        "-DCMAKE_CXX_FLAGS=$quick -include $PWD/tests/kernels/cpu/plain_vnni.h")
    runner=("$python" -S)
    packages=$("$python" -c 'import sysconfig; print(sysconfig.get_path("platlib"))')
    tests=(tests/kernels/cpu/test_{byte,block}_linear.py
        -k "([avx2_vnni or [avx512_vnni) and (test_byte_linear or by_block)")
    ;;
*)
    echo "There is no build named $kind." >&2
    exit 2
    ;;
esac

cmake -S "$sources/native" -B "$work/native" -DFUSELINE_IN_TREE=OFF "-DPython_EXECUTABLE=$python" \
    --log-level=WARNING "${options[@]}"
cmake --build "$work/native" --parallel "$(nproc)"

# With -S, Python sees no installed Fuseline, only this copy of the package.
rm -rf "$work/fuseline_kernels"
cp -R kernels/fuseline_kernels "$work"
cp kernels/build.toml "$work/native/libfuseline.so" "$work/fuseline_kernels"
[ $# -eq 1 ] || tests=("${@:2}")
PYTHONPATH=$work:$packages "${runner[@]}" -m pytest -q --capture=sys -p no:cacheprovider \
    --confcutdir tests/kernels "${workers[@]}" "${tests[@]}"
