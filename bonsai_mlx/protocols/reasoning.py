"""The reasoning fields of a chat completion, as vLLM, llama.cpp, Ollama and others spell them."""

from bonsai_mlx.base.checks import check_choice, check_switch
from bonsai_mlx.protocols import fields
from bonsai_mlx.protocols.body import Body
from bonsai_mlx.text.thinking import THINK, THINK_END

# llama.cpp's and Groq's formats: whether the reasoning has its own field, and whether it is in tags
# at the start of the content.
_FORMATS = {
    **dict.fromkeys(("auto", "deepseek", "parsed"), (True, False)),
    **dict.fromkeys(("none", "raw"), (False, True)),
    "deepseek-legacy": (True, True),
    "hidden": (False, False),
}
_SWITCHES = {"on": True, "off": False, "auto": None}


class ChatReasoning:
    """Reads whether the model should think, and puts its reasoning where the client wants it."""

    def __init__(self, body: Body) -> None:
        self.variables = dict(body.take("chat_template_kwargs", dict, {}))
        effort = body.raw("reasoning_effort")
        switch = self.variables.pop("enable_thinking", body.raw("enable_thinking"))
        # `think` is Ollama's. `reasoning` is OpenRouter's object, or else much the same as `think`.
        details = body.child("reasoning", "summary") if body.has_object("reasoning") else Body({})
        implied = details.raw("enabled")
        for word in (details.raw("effort"), body.raw("reasoning"), body.raw("think")):
            word = _SWITCHES.get(word, word) if isinstance(word, str) else word
            if isinstance(word, bool):
                implied = word if implied is None else implied
            elif effort is None:
                effort = word
        # enable_thinking has the last word. Of the rest, "off" beats an effort, which beats "on".
        if switch is None and (effort is None or implied is False):
            switch = implied
        self.options = fields.thinking_options(effort, switch) | details.options(
            max_tokens="thinking_budget"
        )

        wanted = check_switch("include_reasoning", body.raw("include_reasoning", True))
        excluded = details.take("exclude", bool, False) or not wanted
        name = check_choice("reasoning_format", body.raw("reasoning_format", "auto"), _FORMATS)
        self._in_field, self._in_tags = _FORMATS["hidden" if excluded else name]
        self._open: set[int] = set()  # The choices whose closing tag is still to be written.

    def place(self, index: int, reasoning: str, text: str, *, ended: bool) -> tuple[str, str]:
        """Return the reasoning_content and the content for the next part of choice `index`."""
        tagged = ""
        if self._in_tags and reasoning:
            tagged = reasoning if index in self._open else f"{THINK}\n{reasoning}"
            self._open.add(index)
        if index in self._open and (text or ended):
            tagged += f"\n{THINK_END}\n\n"
            self._open.remove(index)
        return reasoning if self._in_field else "", tagged + text
