# Sourced by the other scripts. Makes .venv hold this checkout, with the extras named in $EXTRAS.
set -eu
ROOT=$(cd "$(dirname "$0")/.." && pwd)
VENV=$ROOT/.venv

if [ ! -x "$VENV/bin/pip" ]; then
    for python in python3 python3.15 python3.14 python3.13 python3.12 python3.11 python ""; do
        [ -n "$python" ] || { echo "bonsai-mlx needs Python 3.11 or later." >&2; exit 1; }
        "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null && break
    done
    "$python" -m venv --clear "$VENV" >&2
fi

# Install again only when the dependencies or the C sources have changed.
state=$(cd "$ROOT" && find pyproject.toml setup.py bonsai_mlx -name '*.[ch]' -o -name '*.toml' -o -name setup.py |
    sort | xargs cat | cksum)
stamp=$VENV/installed-${EXTRAS:-base}
if [ "$(cat "$stamp" 2>/dev/null)" != "$state" ]; then
    echo "Installing into $VENV; this takes a minute or more the first time." >&2
    find "$ROOT/bonsai_mlx" -name '*.so' -delete # A failed build must not leave an old one.
    "$VENV/bin/pip" install --quiet --editable "$ROOT${EXTRAS:+[$EXTRAS]}" >&2
    echo "$state" >"$stamp"
fi
PATH=$VENV/bin:$PATH
