"""A chat in the terminal: its loop and its slash commands."""

import json
import re
from collections.abc import Callable, Sequence
from contextlib import closing
from functools import partial
from typing import Any

from bonsai_mlx.api.chat import Chat, Turn
from bonsai_mlx.base.errors import InputError
from bonsai_mlx.cli.terminal import console, ollama
from bonsai_mlx.cli.terminal.chat_files import ChatFiles
from bonsai_mlx.cli.terminal.chat_model import ChatModel
from bonsai_mlx.cli.terminal.dropped_files import dropped_paths
from bonsai_mlx.cli.terminal.editor import line_reader, run_loop
from bonsai_mlx.cli.terminal.markdown import ReplyView
from bonsai_mlx.cli.terminal.replies import report_cut, statistics
from bonsai_mlx.engine.engine import Engine
from bonsai_mlx.engine.option_declarations import PRESETS
from bonsai_mlx.engine.options import Options
from bonsai_mlx.formats.images import ImageFile

_KEYS = """
Enter sends, and Alt-Enter starts a new line. Or put several lines between triple quotes.
Up recalls, Ctrl-R searches, and Tab completes. Ctrl-C ends a reply, and Ctrl-D the chat.
To send a message that starts with /, type //."""
_SETTINGS = [
    "max_tokens", "temperature", "top_k", "top_p", "min_p", "repetition_penalty",
    "presence_penalty", "frequency_penalty", "seed", "stop", "ignore_eos", "preset",
    "thinking_budget", "reasoning_effort", "preserve_thinking", "regex", "schema",
]  # fmt: skip


class ChatSession:
    """Sends each line to the model, unless the line is a command such as /save."""

    def __init__(self, model: ChatModel, options: dict[str, Any]) -> None:
        self._model = model
        self._chat = Chat(self._engine, [], options)
        self._status = self._title
        self._files = ChatFiles()
        self._verbose = False
        self._attached: list[ImageFile] = []  # For the next message.
        self._commands: dict[str, tuple[Callable[[str], None], str]] = {
            "/clear": (self._clear, "Forget the conversation, but not the system message"),
            "/image": (self._image, "FILE: show an image with the next message"),
            "/model": (self._change_model, "[MODEL]: go on with another model"),
            "/think": (self._think, "on|off: reason before answering"),
            "/system": (self._system, "[TEXT|off]: show, set or remove the system message"),
            "/set": (self._set, "[NAME VALUE]: show or change a sampling option"),
            "/show": (self._show, "[info|parameters|system|template]: describe the chat"),
            "/verbose": (self._set_verbose, "on|off: give each reply's tokens and speed"),
            "/retry": (self._retry, "Answer the last message again"),
            "/save": (self._save, "FILE: write the messages as JSON"),
            "/load": (self._load, "FILE: go on from saved messages"),
            "/help": (self._help, "Show this"),
            "/exit": (self._exit, "Leave"),
            "/quit": (self._exit, "Leave"),
        }
        completions = [*self._commands, *ollama.ALIASES, "/think on", "/think off"]
        completions += [f"/set {name}" for name in _SETTINGS]
        completions += [f"/set preset {name}" for name in PRESETS]
        self._read = line_reader(completions, lambda: self._status)

    @property
    def _engine(self) -> Engine:
        return self._model.engine

    @property
    def _title(self) -> str:
        return f"{self._engine.checkpoint.name} on {self._engine.network.backend.name}"

    def run(self) -> None:
        console.note(f"{self._title}. Type /help for the commands.", dim=True)
        if self._chat.options.get("think"):
            self._think("on")
        run_loop(self._turn)

    def attach(self, files: Sequence[ImageFile]) -> None:
        """Keep images for the next message, if the model can use them all."""
        counts = [self._engine.prompts.images.tokens(file) for file in files]
        self._attached += files
        for file, tokens in zip(files, counts, strict=True):
            size = f"{file.width:,} x {file.height:,} pixels, {tokens:,} tokens"
            console.note(f"The next message gets an image ({size}).", dim=True)

    def _turn(self) -> None:
        try:
            self._handle(self._read("> "))
        except KeyboardInterrupt:
            console.note("Stopped.", dim=True)

    def _handle(self, line: str) -> None:
        read_more = partial(self._read, "... ")
        if _is_command(line):
            command, argument = ollama.translate(*ollama.first_word(line), self._engine.context)
            if command not in self._commands:
                raise InputError(f"There is no command {command}. Type /help.")
            action, _ = self._commands[command]
            action(ollama.read_quoted(argument, read_more))
            return
        text = line[1:] if line.startswith("//") else ollama.read_quoted(line, read_more)
        if text.strip():
            images, self._attached = self._attached, []  # A message that fails takes them along.
            self._reply(text, images)

    def _reply(self, turn: Turn, images: Sequence[ImageFile] = ()) -> None:
        stream = self._chat.stream(turn, images=[file.data for file in images])
        with closing(stream) as pieces, closing(ReplyView()) as view:
            for piece in pieces:
                view.add(piece)
        if reply := piece.reply:
            used, context = reply.prompt_tokens + reply.generated_tokens, self._engine.context
            speed = f"{reply.generation_tps:,.1f} tokens/s"
            self._status = f"{self._title} | {speed} | context {used:,} of {context:,}"
            if self._verbose:
                console.note(statistics(reply), dim=True)
            report_cut(reply, Options.parse(self._chat.options), context, "/set max_tokens")

    def _clear(self, _: str) -> None:
        self._chat.messages = self._system_messages()
        self._files.forget()
        self._attached = []
        self._status = self._title
        console.note("Cleared.", dim=True)

    def _image(self, text: str) -> None:
        if not text:
            raise InputError("Use /image FILE.")
        self.attach([ImageFile.from_path(path) for path in dropped_paths(text)])

    def _change_model(self, name: str) -> None:
        if name:
            try:
                self._model.change(name.strip("'\""))
            finally:  # Even after a failure, the engine may be a new one.
                self._chat = Chat(self._engine, self._chat.messages, self._chat.options)
                self._status = self._title
            if self._chat.options.get("think"):
                self._think("on")
        console.note(f"The model is {self._title}.", dim=True)

    def _think(self, switch: str) -> None:
        wanted, able = _is_on("/think", switch), self._engine.prompts.template.can_think
        self._chat.options["think"] = able and wanted
        console.note(f"Thinking is {switch}." if able or not wanted else "This model cannot think.")

    def _set_verbose(self, switch: str) -> None:
        self._verbose = _is_on("/verbose", switch)
        console.note(f"Statistics are {switch}.", dim=True)

    def _show(self, topic: str) -> None:
        if topic not in ("", "info", "parameters", "system", "template"):
            raise InputError("Use /show, alone or with info, parameters, system or template.")
        if topic in ("", "info"):
            console.note(f"Model: {self._title}\nContext: {self._engine.context:,} tokens")
        if topic in ("", "parameters"):
            self._set("")
        if topic in ("", "system"):
            self._system("")
        if topic == "template":
            console.note(self._engine.tokenizer.vocabulary.chat_template or "The model has none.")

    def _system(self, text: str) -> None:
        if text and self._system_messages():
            del self._chat.messages[0]
        if text and text != "off":
            self._chat.messages.insert(0, {"role": "system", "content": text})
        system = self._system_messages()
        console.note(f"System message: {system[0]['content'] if system else '(none)'}")

    def _set(self, argument: str) -> None:
        """Change an option, given as NAME VALUE or NAME=VALUE, and show all of the options."""
        name, _, text = re.sub(r"\s*=\s*|\s+", " ", argument, count=1).partition(" ")
        name = name.replace("-", "_")
        options = self._chat.options
        if name:
            if name not in _SETTINGS or not text:
                raise InputError(f"Use /set NAME VALUE, with one of {', '.join(_SETTINGS)}.")
            change = {name: text if name == "regex" and text != "default" else _value(text)}
            options = (
                Options.parse(change).with_defaults(Options.parse(options | {name: None})).given()
            )
        # A request that never runs checks the options together, and fills in the model's defaults.
        sampling = self._engine.generation("Hi", Options.parse(options)).sampler.params
        self._chat.options = options
        now = options | vars(sampling)
        now["presence_penalty"] += sampling.recent_penalty
        console.note(
            ", ".join(f"{key} {json.dumps(now[key])}" for key in _SETTINGS if key in now), dim=True
        )

    def _retry(self, _: str) -> None:
        before = self._chat.messages
        asked = [n for n, message in enumerate(before) if message["role"] == "user"]
        if not asked:
            raise InputError("There is no message to answer again.")
        self._chat.messages = before[: asked[-1]]
        try:
            self._reply([before[asked[-1]]])
        finally:
            if len(self._chat.messages) == asked[-1]:  # Nothing came, so the old reply stands.
                self._chat.messages = before

    def _save(self, path: str) -> None:
        self._files.save(self._chat, _file("/save", path))
        console.note(f"Saved {len(self._chat.messages)} messages to {path}.", dim=True)

    def _load(self, path: str) -> None:
        if self._model.is_model(name := _file("/load", path)):
            self._change_model(name)
            return
        self._files.load(self._chat, name)
        console.note(f"Loaded {len(self._chat.messages)} messages.", dim=True)

    def _help(self, _: str) -> None:
        lines = [f"{name:<10}{text}" for name, (_, text) in self._commands.items()]
        lines += [f"{alias:<10}As {name}" for alias, name in ollama.ALIASES.items()]
        console.note("\n".join(lines) + _KEYS)

    def _exit(self, _: str) -> None:
        raise EOFError

    def _system_messages(self) -> list[dict[str, Any]]:
        """Return the system message that opens the chat, as a list that may be empty."""
        return [message for message in self._chat.messages[:1] if message["role"] == "system"]


def _is_command(line: str) -> bool:
    """Whether a line starts with a command. A path such as /usr/bin is not one."""
    word, _ = ollama.first_word(line)
    return word in ollama.ALIASES or (word.startswith("/") and word[1:].isalpha())


def _is_on(command: str, switch: str) -> bool:
    if switch not in ("on", "off"):
        raise InputError(f"Use {command} on or {command} off.")
    return switch == "on"


def _value(text: str) -> Any:
    """Read a /set value as JSON, or else as a string. "default" is None, which unsets."""
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return None if text == "default" else text


def _file(command: str, text: str) -> str:
    if not text:
        raise InputError(f"Use {command} FILE.")
    return text.strip("'\"")
