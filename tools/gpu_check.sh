#!/usr/bin/env bash
# Build gramlet with the packages that PYTHON already has, then run the GPU tests and the GPU benchmark.
# Nothing is fetched, and nothing is installed outside a temporary folder. docs/contributing.md lists what must be there.
#
#     tools/gpu_check.sh [the benchmark's arguments]
set -euo pipefail
cd "$(dirname "$0")/.."
python=${PYTHON:-python3}
has() { "$python" -c "import importlib.util, sys; sys.exit(not importlib.util.find_spec('$1'))"; }
need() { for package; do has "$package" || { echo "$python lacks $package" >&2; exit 1; }; done; }

need torch triton numpy ml_dtypes filelock safetensors huggingface_hub rich typer transformers pytest
if [[ ${TRITON_INTERPRET:-0} != 1 ]] && ! "$python" -c "import sys, torch; sys.exit(not torch.cuda.is_available())"; then
  echo "torch finds no GPU. TRITON_INTERPRET=1 rehearses this command without one." >&2
  exit 1
fi

if [[ $("$python" -c "import gramlet; print(gramlet.__file__)" 2>/dev/null) != "$(pwd -P)"/src/* ]]; then
  need pip scikit_build_core nanobind
  site=$(mktemp -d)
  trap 'rm -rf "$site"' EXIT
  "$python" -m pip install --quiet --no-index --no-deps --no-build-isolation --no-cache-dir --target "$site" .
  export PYTHONPATH=$site${PYTHONPATH:+:$PYTHONPATH}
fi

# Most of the tests' time goes into compiling the kernel for each format, so they run side by side.
workers=0 status=0
has xdist && workers=$(($(nproc) / 2 > 8 ? 8 : $(nproc) / 2))
export HF_HUB_OFFLINE=1 PYTHONUNBUFFERED=1
PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 OMP_NUM_THREADS=1 "$python" -m pytest -q -rfEs --tb=short tests/*/test_gpu_*.py \
  $( ((workers > 1)) && echo -p xdist.plugin -n "$workers") || status=1
tests=$( ((status)) && echo FAILED || echo passed)
"$python" -m benchmarks.kernels "$@" || status=1
echo "The tests $tests, and everything took $SECONDS s."
exit "$status"
