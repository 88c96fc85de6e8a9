"""The manual and the shell know every command."""

import re

import pytest
from click.shell_completion import ShellComplete

from bonsai_mlx.cli.group import cli
from tests.checkpoints import ROOT

PAGE = (ROOT / "docs/commands.md").read_text()


def test_the_page_has_each_command_and_each_flag_that_a_reply_takes():
    flags = [max(option.opts, key=len) for option in cli.commands["generate"].params[1:]]
    missing = [name for name in (*cli.commands, *flags) if not re.search(f"`{name}[ `]", PAGE)]
    assert missing == []


@pytest.mark.parametrize(
    ("line", "offered"),
    [
        ("run bonsai2.", ["bonsai2.5-27b", "bonsai2.5-27b-mtp"]),
        ("run ./m", ["./m"]),
        ("serve image-t", ["image-ternary"]),
        ("image -m image-1", ["image-1bit"]),
        ("ls --j", ["--json"]),
        ("pull --u", ["--update"]),
        ("chat demo --draft m", ["mtp"]),
    ],
)
def test_a_shell_completes_names_and_flags(line, offered):
    *words, typed = line.split()
    shell = ShellComplete(cli, {}, "bonsai-mlx", "_BONSAI_MLX_COMPLETE")
    assert [item.value for item in shell.get_completions(words, typed)] == offered
