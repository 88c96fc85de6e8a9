"""Chats: in Python, through a pipe, and on a real pseudo-terminal."""

import json
import os
import select
import subprocess
import time

import pexpect
import pyte
import pytest

import bonsai_mlx
from bonsai_mlx import InputError
from tests.cli.inline import call
from tests.helpers import COMMAND, run

UP, LEFT, CTRL_C, CTRL_D, CTRL_R = "\x1b[A", "\x1b[D", "\x03", "\x04", "\x12"


def test_later_turns_reuse_all_before_the_previous_reply():
    model = bonsai_mlx.load("demo")
    chat, opened = (
        model.chat(system="Be brief. " * 400, max_tokens=5),
        len(model.tokenizer.encode("<think>\n\n</think>\n\n")),
    )
    first, second, third = (chat.send(text) for text in ("Hi", "Thanks", "Bye"))
    assert first.prompt_tokens > 2000
    assert (second.cached_tokens, third.cached_tokens) == (
        first.prompt_tokens - opened,
        second.prompt_tokens - opened,
    )


def test_a_chat_that_outgrows_its_context_says_so_and_keeps_its_messages(caplog):
    chat = bonsai_mlx.load("demo", context=128).chat(system="Be brief.", temperature=0)
    assert [chat.send(f"What is {n % 5 + 1} + 1?").finish_reason for n in range(9)] == ["stop"] * 9
    assert len(chat.messages) == 19 and "no longer sees" in caplog.text
    with pytest.raises(InputError, match=r"context holds \(?128"):
        chat.send("word " * 200)
    assert len(chat.messages) == 19


def test_the_command_says_when_it_drops_turns():
    done = call("chat", "-m", "demo", "--temp", 0, "--context", 64, input="What is 1 + 1?\n" * 4)
    assert done.stdout == "1 + 1 = 2.\n" * 4 and "no longer sees" in done.stderr


def test_text_is_escaped_for_jupyter(demo):
    chat = demo.chat()
    chat.send("<script>")
    assert "<script>" not in chat._repr_html_() and "&lt;script&gt;" in chat._repr_html_()


def test_the_commands_work_through_a_pipe(tmp_path):
    saved = tmp_path / "my chat.json"
    script = f"""/system Be brief.\nWhat is 1 + 1?\n/save {saved}\n/clear\n/think on\nWhat is 2 + 2?
/think off\n/load {saved}\n/retry\n/set top_p 7\n/nonsense\n/load nowhere\n/help\n/quit\nHello\n"""
    done = run("chat", "-m", "demo", "--temp", 0, input=script)
    assert done.stdout == "1 + 1 = 2.\n2 + 2 = 4.\n1 + 1 = 2.\n"
    assert (
        done.stderr.count("Error:") == 3
        and done.stderr.count("I add") == 1
        and "/retry" in done.stderr
    )
    roles = {"system": "Be brief.", "user": "What is 1 + 1?", "assistant": "1 + 1 = 2."}
    assert json.loads(saved.read_text()) == [{"role": r, "content": c} for r, c in roles.items()]


class Terminal:
    def __init__(self, *arguments, command=COMMAND, **variables):
        self.screen, self.raw = pyte.Screen(100, 40), ""
        self.screen.write_process_input = lambda text: self.child.send(text)
        self.stream = pyte.Stream(self.screen)
        variables = os.environ | {"TERM": "xterm-256color"} | variables
        arguments = [*command[1:], "chat", "-m", "demo", "--temp", "0", *arguments]
        self.child = pexpect.spawn(
            command[0], arguments, env=variables, dimensions=(40, 100), encoding="utf-8"
        )
        self.prompt()

    def wait(self, condition):
        deadline = time.monotonic() + 60
        while not condition():
            assert time.monotonic() < deadline, self.text
            try:
                self.raw += (data := self.child.read_nonblocking(65536, 0.05))
                self.stream.feed(data)
            except pexpect.TIMEOUT:
                pass

    @property
    def text(self):
        return "\n".join(line.rstrip() for line in self.screen.display)

    def prompt(self):
        self.wait(
            lambda: (
                self.screen.display[self.screen.cursor.y].rstrip() == ">"
                and "demo on" in self.screen.display[-1]
            )
        )

    def type(self, keys, expected):
        self.child.send(keys)
        self.wait(lambda: expected in self.text)
        self.prompt()

    def leave(self):
        self.child.send(CTRL_D)
        self.child.expect(pexpect.EOF)
        return self.child.wait()


def test_editing_history_completion_markdown_and_the_status_line(tmp_path):
    terminal = Terminal(BONSAI_CACHE=str(tmp_path))
    terminal.type("What is 1 + 1?\r", "1 + 1 = 2.")
    assert "tokens/s | context" in terminal.screen.display[-1]
    terminal.type(f"{UP}{LEFT}\x7f3\r", "1 + 3 = 4.")
    terminal.type("Write a Python program.\r", 'print("Hello, world!")')
    assert "```" not in terminal.text and "**" not in terminal.text
    line = next(n for n, text in enumerate(terminal.screen.display) if "print(" in text)
    assert len({cell.fg for cell in terminal.screen.buffer[line].values()}) > 2

    terminal.child.send("/cle\t")
    terminal.wait(lambda: "/clear" in terminal.text)
    terminal.type("\r", "Cleared.")
    terminal.type("/set max_tokens 5\r", "max_tokens 5")
    terminal.type(f"{CTRL_R}Python\r\r", "cut at 5 tokens")
    terminal.type("\x1b[200~one\ntwo\x1b[201~\x1b\rthree\r", "three")
    terminal.type(f"/save {tmp_path}/c.json\r", "Saved")
    assert json.loads((tmp_path / "c.json").read_text())[-2]["content"] == "one\ntwo\nthree"
    assert terminal.leave() == 0


def test_ctrl_c_ends_the_reply_and_keeps_the_chat(tmp_path):
    terminal = Terminal("--backend", "reference", NO_COLOR="1", BONSAI_CACHE=str(tmp_path))
    terminal.child.send("Tell me a story.\r")
    terminal.wait(lambda: "Once" in terminal.text)
    terminal.type(CTRL_C, "Stopped.")
    terminal.type(f"/save {tmp_path}/c.json\r", "Saved")
    partial = json.loads((tmp_path / "c.json").read_text())[1]["content"]
    assert partial.startswith("Once") and "morning" not in partial
    assert terminal.leave() == 0


def test_a_model_s_output_cannot_steer_the_terminal(tmp_path):
    hostile = b"\x1b]0;owned\x07 &#27;]0;owned&#7; \xc2\x9b2J ok"
    script = (
        "from bonsai_mlx.text.tokenizer import Tokenizer; from bonsai_mlx.cli.main import main;"
        f"Tokenizer.token_bytes = lambda *a, **k: {hostile!r}; main()"
    )
    terminal = Terminal("-n", "2", command=[COMMAND[0], "-c", script], BONSAI_CACHE=str(tmp_path))
    terminal.type("Hi\r", "ok")
    assert "\x1b]0;owned" not in terminal.raw and "\x9b" not in terminal.raw
    assert terminal.leave() == 0


def test_a_turn_s_preset_beats_the_chat_s_own_settings(demo):
    chat = demo.chat(temperature=1000, top_p=1)
    assert chat.send("What is 2 + 2?", preset="greedy").text == "2 + 2 = 4."
    with pytest.raises(InputError, match="list"):
        demo.chat("Be brief")


def converse(folder, *lines):
    return call("chat", "-m", "demo", "--temp", 0, "-n", 9, input="\n".join(lines), cwd=folder)


def contents(path):
    return [message["content"] for message in json.loads(path.read_text())]


OLD = [{"role": "user", "content": "Mine"}, {"role": "assistant", "content": "Yes"}]


@pytest.mark.parametrize(
    ("stored", "lines"),
    [
        ("precious", []),
        (OLD, []),
        ({"model": "m", "messages": OLD}, []),
        ({"model": "m", "messages": OLD}, ["/load a"]),
        ("precious", ["/load a"]),
        (OLD, ["/load a", "/clear"]),
        (OLD, ["/save b", "/load a", "/load b"]),
    ],
)
def test_save_keeps_a_file_that_is_not_this_conversation_s(tmp_path, stored, lines):
    (tmp_path / "a").write_text(json.dumps(stored))
    done = converse(tmp_path, *lines, "/save a")
    assert done.returncode == 1 and "so it was not replaced" in done.stderr
    assert json.loads((tmp_path / "a").read_text()) == stored


@pytest.mark.parametrize("name", ["demo", "ternary-1.7b", "chat.gguf"])
def test_a_saved_chat_wins_over_a_model_of_its_name(tmp_path, name):
    done = converse(tmp_path, "Hi", f"/save {name}", "/clear", f"/load {name}", "/save after")
    assert "Loaded 2 messages" in done.stderr and contents(tmp_path / "after")[0] == "Hi"


def test_save_replaces_what_this_chat_loaded_or_saved_by_any_name(tmp_path):
    (tmp_path / "a").write_text(json.dumps(OLD))
    (tmp_path / "link").symlink_to("a")
    (tmp_path / "empty").touch()
    saves = ["/save link", "/save empty", "/save new"]
    assert "Error" not in converse(tmp_path, "/load ./a", *saves, "Hi", *saves).stderr
    for name in ("a", "empty", "new"):
        assert contents(tmp_path / name)[:3] == ["Mine", "Yes", "Hi"]


@pytest.mark.slow
def test_save_keeps_what_another_chat_has_written_since(tmp_path):
    terminal = Terminal(BONSAI_CACHE=str(tmp_path))
    terminal.type(f"/save {tmp_path}/a\r", "Saved")
    (tmp_path / "a").write_text(json.dumps(OLD))
    terminal.type(f"/save {tmp_path}/a\r", "Error")
    assert contents(tmp_path / "a") == ["Mine", "Yes"] and terminal.leave() == 0


def test_ollama_s_commands_work(tmp_path):
    done = converse(
        tmp_path,
        *("Hi", "/reset", "/?", "/set system Be brief.", "/set nothink", "/set verbose"),
        *("/set parameter num_predict 3", "/set parameter repeat_penalty 1.5"),
        *("/set parameter top_k 7", '/set parameter stop 1 "a b"', "/set format json"),
        *("/set noformat", "/show", "Tell me a story.", "/save a", "/bye", "/save b"),
    )
    assert "Error" not in done.stderr and "/retry" in done.stderr
    shown = done.stderr[done.stderr.index("Context: 4,096") :]
    for fact in ("max_tokens 3", "repetition_penalty 1.5", "top_k 7", 'stop ["1", "a b"]'):
        assert fact in shown
    assert "Be brief." in shown and "3 generated" in shown and "schema" not in shown
    assert contents(tmp_path / "a")[:2] == ["Be brief.", "Tell me a story."]
    assert not (tmp_path / "b").exists()


@pytest.mark.parametrize(
    ("line", "answer"),
    [
        ("/show template", "<|im_start|>"),
        ("/show info", "demo on"),
        ("/show modelfile", "Error: Use /show"),
        ("/set think", "Thinking is on"),
        ("/set think low", 'reasoning_effort "low"'),
        ("/set parameter num_predict -1", "max_tokens 4096"),
        ("/set parameter seed -1", "seed null"),
        ("/set parameter num_ctx 8192", "--context"),
        ("/set parameter mirostat 2", "Error: Use /set NAME VALUE"),
        ("/set parameter", "Error: Use /set NAME VALUE"),
        ('/set parameter stop "a', "Error: "),
    ],
)
def test_a_command_of_ollama_s_gets_an_answer_and_is_no_message(tmp_path, line, answer):
    done = converse(tmp_path, line)
    assert answer in done.stderr and not done.stdout
    assert done.returncode == ("Error:" in done.stderr)


@pytest.mark.parametrize(
    ("typed", "message"),
    [
        ('"""One\n\n  two\n/bye\n"""', "One\n\n  two\n/bye"),
        ('"""\n/clear"""', "/clear"),
        ('"""One"""', "One"),
        ('"""A docstring""" is what?', '"""A docstring""" is what?'),
        ('What is """?', 'What is """?'),
        ('/set system """One\ntwo"""', "One\ntwo"),
        ('/system """\nOne\ntwo\n"""', "One\ntwo"),
    ],
)
def test_triple_quotes_make_one_text_of_several_lines(tmp_path, typed, message):
    converse(tmp_path, typed, "/save a")
    assert contents(tmp_path / "a")[0] == message


def test_quotes_that_never_close_are_an_error(tmp_path):
    done = converse(tmp_path, '"""One', "two")
    assert (done.returncode, done.stdout) == (1, "") and 'closing """' in done.stderr


@pytest.mark.slow
def test_triple_quotes_work_in_a_terminal(tmp_path):
    terminal = Terminal("-n", "2", BONSAI_CACHE=str(tmp_path))
    terminal.child.send('"""One\r')
    terminal.wait(lambda: "..." in terminal.text)
    terminal.type('two"""\r', "cut at 2")
    terminal.type(f"/save {tmp_path}/a\r", "Saved")
    assert contents(tmp_path / "a")[0] == "One\ntwo" and terminal.leave() == 0


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be"])
def test_a_pipe_is_read_in_any_encoding_and_a_line_at_a_time(tmp_path, encoding):
    system = "\u0a05\u0100\u0a05 \U0001f333"  # In UTF-16 these hold the bytes of a newline.
    command = [*COMMAND, "chat", "-m", "demo", "--temp", "0"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, cwd=tmp_path, bufsize=0, **pipes) as chat:
        chat.stdin.write("\ufeffWhat is 1 + 1?\r\n".encode(encoding))
        assert select.select([chat.stdout], [], [], 60)[0]
        assert chat.stdout.readline() == b"1 + 1 = 2.\n"
        chat.communicate(f"/system x\r\n/system {system}\r/save c".encode(encoding))
    assert json.loads((tmp_path / "c").read_text())[0]["content"] == system


@pytest.mark.slow
def test_a_first_line_shorter_than_a_byte_order_mark_is_answered_at_once():
    command = [*COMMAND, "chat", "-m", "demo", "--max-tokens", "2"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as chat:
        os.write(chat.stdin.fileno(), b"1\n")
        assert select.select([chat.stdout], [], [], 60)[0]
        chat.communicate()
    assert chat.returncode == 0


@pytest.mark.slow
def test_a_bad_byte_in_a_pipe_spoils_only_its_own_line(tmp_path):
    typed = b"/system \xff\n/system Be brief.\n/save c\n\xe2\x82"
    command = [*COMMAND, "chat", "-m", "demo"]
    done = subprocess.run(command, input=typed, cwd=tmp_path, capture_output=True, timeout=60)
    assert done.returncode == 1 and done.stderr.count(b"not UTF-8") == 2
    assert json.loads((tmp_path / "c").read_text())[0]["content"] == "Be brief."


def test_a_closed_input_ends_the_chat():
    assert run("chat", "-m", "demo", preexec_fn=lambda: os.close(0)).returncode == 0
