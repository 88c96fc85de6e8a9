"""A folder with a job's files in it."""

import json

from tests.cli.inline import call


def records(path):
    """Read an output as a strict parser does, which takes no NaN or Infinity."""

    def refuse(word):
        raise AssertionError(f"{word} is not JSON")

    return [json.loads(line, parse_constant=refuse) for line in path.read_text().splitlines()]


def sums(*numbers):
    """Rows that the demo model can answer."""
    return [{"id": f"q{n}", "prompt": f"What is {n} + 1?"} for n in numbers]


def solved(*numbers):
    return [f"{n} + 1 = {n + 1}." for n in numbers]


class Job:
    def __init__(self, folder):
        self.folder, self.source = folder, folder / "in.jsonl"
        self.out, self.archive = folder / "out.jsonl", folder / "out.jsonl.old"

    def write(self, content, name="in.jsonl", encoding="utf-8"):
        """Save the input. `content` is its text, or its rows."""
        text = content if isinstance(content, str) else "\n".join(map(json.dumps, content))
        self.source = self.folder / name
        self.source.write_bytes(text.encode(encoding))
        return self

    def run(self, *flags):
        """Later flags beat earlier flags, so a test may name another model or temperature."""
        usual = ["-m", "demo", "--temp", 0, "--threads", 1, "--json"]
        return call("batch", self.source.name, self.out.name, *usual, *flags, cwd=self.folder)

    def tally(self, *flags):
        done = self.run(*flags)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    def refusal(self, *flags):
        """The message of a run that must fail and change no file."""
        before = {path: path.read_bytes() for path in self.folder.iterdir() if path.is_file()}
        done = self.run(*flags)
        assert done.returncode == 1 and not done.stdout
        assert before == {p: p.read_bytes() for p in self.folder.iterdir() if p.is_file()}
        return done.stderr

    def column(self, name):
        return [record.get(name) for record in records(self.out)]
