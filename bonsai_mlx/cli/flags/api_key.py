"""The server's API key. Wherever a key was meant, the server gets it or does not start."""

import os
import re
from pathlib import Path

from bonsai_mlx.base.errors import InputError
from bonsai_mlx.cli.flags.variables import API_KEY, EnvFile, env_files

# A near miss, such as BONSAI_APIKEY or BONSAI_API_KEY_FILE, also shows that a key was meant.
_LIKE_API_KEY = r"(?i)\bBONSAI[-_]?(?:API[-_]?)?KEY(?![a-z])"
# $NAME, $(...) and ${...}, which a shell would expand. Unexpanded, such a key is easy to guess.
_UNEXPANDED = r"^\$[A-Z_][A-Z0-9_]*$|\$[({].*[)}]"


def find_key(given: str | None, *, allow_no_key: bool) -> tuple[str | None, Path | None]:
    """Return the key, and the .env that it came from, if any.

    `given` is the value of --api-key or of its variable. Unlike other settings, the key may be in
    any .env above the current folder, so that a nearer file cannot hide it.
    """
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
