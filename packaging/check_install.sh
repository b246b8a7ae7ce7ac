#!/usr/bin/env bash
# Installs the committed tree as a user would, in a new environment for each release of torch.
#
#   packaging/check_install.sh [RELEASE...]      default: 2.11.0 and the newest
#
# Each release takes a few minutes and, with torch's CUDA libraries, about 6 GB while it runs.
set -euo pipefail
checkout=$(git -C "$(dirname "$0")" rev-parse --show-toplevel)
source_url="git+file://$checkout@$(git -C "$checkout" rev-parse HEAD)"
[ $# -gt 0 ] || set -- 2.11.0 newest

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"
unset VIRTUAL_ENV PYTHONPATH NAIAD_LIBRARY LIBTORCH_USE_PYTORCH
export CARGO_TARGET_DIR="$work/target" NAIAD_CACHE_DIR="$work/cache"

pip() { env/bin/python -m pip --quiet "$@"; }
torch_release() { env/bin/python -c "import importlib.metadata as m; print(m.version('torch'))"; }
fail() { echo "$1" >&2; exit 1; }

for release in "$@"; do
  python3 -m venv --clear env
  if [ "$release" = newest ]; then pip install torch; else pip install "torch==$release"; fi
  pip install numpy
  release=$(torch_release)

  echo "== torch $release: from git"
  pip install --no-cache-dir "$source_url"
  [ "$(torch_release)" = "$release" ] || fail "Installing Naiad replaced torch"
  env/bin/python -m naiad doctor

  echo "== torch $release: a wheel from an earlier release is refused"
  for wheel in wheels/*/*.whl; do
    [ -e "$wheel" ] || continue
    pip install --force-reinstall --no-deps "$wheel"
    if message=$(env/bin/python -c "import naiad" 2>&1); then fail "$wheel was accepted"; fi
    grep "built for torch .*, but torch $release" <<<"$message"
  done

  echo "== torch $release: from a wheel"
  pip wheel --no-cache-dir --no-deps --wheel-dir "wheels/$release" "$source_url"
  pip uninstall --yes naiad
  pip install "wheels/$release"/*.whl pytest
  env/bin/python -m pytest --quiet -p no:cacheprovider \
    "$checkout"/python_tests/package/test_{distributed,loading,nn,patch}.py
done
echo "Naiad installs and works with each release."
