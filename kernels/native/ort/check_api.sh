#!/bin/sh
# Checks api.h against the onnxruntime_c_api.h that lies somewhere under the given folder.
set -eu
folder=${1:?usage: check_api.sh FOLDER, such as a conda environment with onnxruntime-cpp}
header=$(find "$folder" -name onnxruntime_c_api.h | head -n 1)
if [ -z "$header" ]; then
    echo "There is no onnxruntime_c_api.h under $folder." >&2
    exit 1
fi
"${CXX:-c++}" -std=c++17 -fsyntax-only -Wno-ignored-attributes \
    -isystem "$(dirname "$header")" "$(dirname "$0")/check_api.cpp"
echo "api.h agrees with $header"
