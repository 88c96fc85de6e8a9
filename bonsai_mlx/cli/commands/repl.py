"""`bonsai-mlx repl`: make many pictures from one load of the model."""

from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Any

import click

from bonsai_mlx.base.checks import check_choice
from bonsai_mlx.base.errors import InputError
from bonsai_mlx.cli.flags import image_options
from bonsai_mlx.cli.terminal import console, pictures
from bonsai_mlx.cli.terminal.destination import Destination

if TYPE_CHECKING:
    from bonsai_mlx.image import ImageModel

_COMMANDS = {
    ":steps N": "More steps take longer",
    ":seed [N]": "Use one seed; without N, a new one for each picture",
    ":size WxH": "Multiples of 16; one number makes a square",
    ":fast": "2 steps at 384x384",
    ":hq": "8 steps at 512x512",
    ":out [PATH]": "A file or a folder; without PATH, this folder. A taken name gets a number",
    ":open on|off": "Open each picture in the system's viewer",
    ":show": "The settings",
    ":help": "This list",
    ":quit": "Or Ctrl-D. Ctrl-C only gives up a picture",
}


@click.command("repl")
@image_options.all_flags
def command(out: str | None, in_viewer: bool, **given: Any) -> None:
    """Make many pictures from one load. Each line is a prompt, or a command such as :help."""
    from bonsai_mlx.cli.terminal.editor import is_interactive, line_reader, run_loop

    session = _ImageSession({}, Destination(out, replace=False), in_viewer)
    session.change(**image_options.request_keywords(given))
    model = pictures.load_model(**image_options.loading.pick(given), keep=True)
    console.note(f"{model.name} on {model.backend}. Type a prompt, or :help.", dim=True)
    read = line_reader([usage.split()[0] for usage in _COMMANDS], session.status)

    def turn() -> None:
        try:
            line = read("> ").strip()
            if line.startswith(":"):
                session.run_command(line)
            elif line:
                session.generate(model, line)
        except KeyboardInterrupt:
            if not is_interactive():
                raise
            console.note("Interrupted. :quit leaves.", dim=True)

    run_loop(turn)


@dataclass
class _ImageSession:
    """The settings for the next picture, and the commands that change them."""

    settings: dict[str, Any]
    destination: Destination
    in_viewer: bool

    def change(self, **changes: int | None) -> None:
        """Check the changes and apply them. With no seed, each picture gets a new one."""
        from bonsai_mlx.image.request import ImageRequest

        settings = self.settings | changes
        checked = asdict(ImageRequest.parse("Any prompt", **settings))
        self.settings = {name: checked[name] for name in ("steps", "width", "height")}
        self.settings["seed"] = settings.get("seed")

    def status(self) -> str:
        seed = "random" if self.settings["seed"] is None else self.settings["seed"]
        shape = "size {width}x{height}, steps {steps}".format_map(self.settings)
        viewer = "on" if self.in_viewer else "off"
        return f"{shape}, seed {seed}, out {self.destination.path}, open {viewer}"

    def generate(self, model: "ImageModel", prompt: str) -> None:
        picture, _ = pictures.generate(model, prompt=prompt, **self.settings)
        path = self.destination.save(picture)
        pictures.present(picture, path)
        if self.in_viewer:
            pictures.open_in_viewer(path)

    def run_command(self, line: str) -> None:
        from bonsai_mlx.image.request import parse_size

        match line.split(maxsplit=1):
            case [":quit" | ":q" | ":exit"]:
                raise EOFError
            case [":help"]:
                console.write_table(_COMMANDS.items())
                return
            case [":show" | ":set"]:
                console.write(self.status())
                return
            case [":seed"] | [":seed", "random"]:
                self.change(seed=None)
            case [":seed" | ":steps" as command, number]:
                self.change(**{command[1:]: _integer(number)})
            case [":size", size]:
                self.change(**parse_size(size))
            case [":fast"]:
                self.change(steps=2, width=384, height=384)
            case [":hq"]:
                self.change(steps=8, width=512, height=512)
            case [":out", *path]:
                self.destination = Destination("".join(path), replace=False)
            case [":open", switch]:
                self.in_viewer = check_choice(":open", switch, ["on", "off"]) == "on"
            case [command, *_]:
                usage = [usage for usage in _COMMANDS if usage.split()[0] == command]
                raise InputError(f"Use {usage[0]}." if usage else "No such command. Try :help.")
        console.note(self.status(), dim=True)


def _integer(text: str) -> int:
    try:
        return int(text)
    except ValueError:
        raise InputError(f"{text!r:.40} is not a whole number.") from None
