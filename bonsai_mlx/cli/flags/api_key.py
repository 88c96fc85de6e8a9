"""The server's API key. Wherever a key was meant, the server gets it or does not start."""

import os
import re
from pathlib import Path

from bonsai_mlx.base.errors import InputError, blame
from bonsai_mlx.base.files import decode_text
from bonsai_mlx.cli.flags.settings import on_command_line
from bonsai_mlx.cli.flags.variables import API_KEY, EnvFile, env_files

# A near miss, such as BONSAI_APIKEY, also shows that a key was meant.
_LIKE_API_KEY = r"(?i)\bBONSAI[-_]?(?:API[-_]?)?KEY(?![a-z])"
# $NAME, $(...) and ${...}, which a shell would expand. Unexpanded, such a key is easy to guess.
_UNEXPANDED = r"^\$[A-Z_][A-Z0-9_]*$|\$[({].*[)}]"
_OPTIONS = ("api_key", "api_key_file")
_MAX_FILE = 4096  # Bytes.


def find_key(
    given: str | None, key_file: Path | None, *, allow_no_key: bool
) -> tuple[str | None, Path | None]:
    """Return the key, and the .env that it came from, if any.

    `given` and `key_file` come from --api-key and --api-key-file, or from their variables. Unlike
    other settings, the key may be in any .env above the current folder, so that a nearer file
    cannot hide it.
    """
    flags = [name for name in _OPTIONS if on_command_line(name)]  # A flag beats a variable.
    if given is not None and key_file and len(flags) != 1:
        raise InputError("Give one key: with --api-key, or with --api-key-file.", options=_OPTIONS)
    if key_file and "api_key" not in flags:
        return _key_from(key_file), None
    if given is not None:
        return _checked(given, f"The key from --api-key or {API_KEY}"), None
    skipped = []
    for file in env_files():
        meant = file.mentions(_LIKE_API_KEY)
        if meant and not file.objection:
            return _key_in(file), file.path
        if meant or file.data is None:
            skipped.append(file)
    for name in os.environ:
        if re.match(_LIKE_API_KEY, name):
            raise InputError(
                f"{name} is set in the environment, but {API_KEY} holds no key. "
                f"Put the key in {API_KEY}, or unset {name}."
            )
    if skipped and not allow_no_key:
        raise InputError(
            f"{skipped[0].path} may hold an API key, but {skipped[0].objection}. "
            f"Give a key with {API_KEY} or --api-key, or pass --allow-no-key."
        )
    return None, None


@blame("api_key_file")
def _key_from(path: Path) -> str:
    """Return the text of a file that holds only a key, and perhaps a final line break."""
    try:
        with path.expanduser().open("rb") as file:
            data = file.read(_MAX_FILE + 1)
    except OSError as error:
        raise InputError(f"Cannot read the key in {path}: {error.strerror}.") from None
    if len(data) > _MAX_FILE:
        raise InputError(f"{path} has over {_MAX_FILE:,} bytes, so it is not a file of one key.")
    return _checked(decode_text(data, path).strip(), f"The key in {path}")


def _key_in(file: EnvFile) -> str:
    what = f"{API_KEY} in {file.path}"
    try:
        values = file.values()
        written = file.values(interpolate=False).get(API_KEY)
    except InputError as error:
        raise InputError(f"Cannot read {API_KEY}. {error}") from None
    if written is None:
        raise InputError(f"Cannot read {what}. Write the line as {API_KEY}=KEY, or remove it.")
    for name in re.findall(r"\$\{(\w+)(?::-)?\}", written):
        if not values.get(name, os.environ.get(name)):
            raise InputError(f"{what} uses ${{{name}}}, which is unset or empty.")
    key = values[API_KEY] or ""
    if re.search(_UNEXPANDED, key):
        raise InputError(f"{what} needs a shell. In a .env, write the key itself or ${{NAME}}.")
    return _checked(key, what)


def _checked(key: str, what: str) -> str:
    if not key.strip():
        raise InputError(f"{what} is empty. Give a key, or remove the setting.")
    if key != key.strip() or re.search("[\r\n]", key):
        raise InputError(f"{what} has a line break or outer spaces, which no client can send.")
    return key
