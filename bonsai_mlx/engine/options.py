"""The checked values of a reply's options. option_declarations.py lists the options themselves."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import fields, make_dataclass, replace
from typing import Any

from bonsai_mlx.base.checks import check_choice, check_names, check_number
from bonsai_mlx.base.errors import InputError, blame
from bonsai_mlx.engine.option_declarations import (
    GENERATE_OPTIONS,
    OUTPUT_FORMS,
    OVERRIDES,
    PRESETS,
    Option,
)
from bonsai_mlx.engine.sampling.sampler import SamplingParams
from bonsai_mlx.text.fim import Infill

# Text, messages, token ids, or the code around a cursor.
Prompt = str | Sequence[Mapping[str, Any]] | Sequence[int] | Infill

# Only the server's clients send these, and their protocol checks them.
_SERVER_OPTIONS = dict.fromkeys(
    [
        "template_variables",
        "preceding_ids",  # Tokens that go before the prompt's own: Ollama's `context`.
        "repeat_last_n",
        "presence_context_size",
        "frequency_context_size",
    ],
    Option(),
)


def dataclass_of(options: Mapping[str, Option]) -> type:
    """Return a frozen dataclass that has a field for each option, with the option's default."""
    fields = [(name, Any, option.default) for name, option in options.items()]
    return make_dataclass("Fields", fields, frozen=True)


def check_options(keywords: Mapping[str, Any], options: Mapping[str, Option]) -> dict[str, Any]:
    """Check each keyword's name and value. Leave out those that are None, which is "not given"."""
    check_names(keywords, options)
    checked = {}
    for name, value in keywords.items():
        if value is not None:
            accepts = options[name].accepts
            if isinstance(accepts, Collection):
                check_choice(name, value, accepts)
            with blame(name):
                checked[name] = accepts(name, value) if callable(accepts) else value
    return checked


class Options(dataclass_of(GENERATE_OPTIONS | _SERVER_OPTIONS)):  # type: ignore[misc]
    """A reply's options, checked as far as they can be without a model. None is "not given"."""

    @classmethod
    def parse(cls, keywords: Mapping[str, Any]) -> "Options":
        given = check_options(keywords, GENERATE_OPTIONS)
        if len(forms := [name for name in OUTPUT_FORMS if name in given]) > 1:
            message = f"A reply can be held to a {' or a '.join(forms)}, but only to one."
            raise InputError(message, options=forms)
        return cls(**given)

    def given(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if value is not None}

    def with_defaults(self, general: "Options") -> "Options":
        """Return these options, with more general ones, such as a chat's, filling the gaps."""
        given = self.given()
        overridden = {other: None for name in given for other in OVERRIDES.get(name, ())}
        return replace(general, **overridden | given)

    def sampling(self, defaults: Mapping[str, float], vocabulary: int) -> SamplingParams:
        """Resolve the sampler's parameters: options beat their preset, which beats `defaults`."""
        for token in self.logit_bias or ():
            check_number("A logit_bias id", token, int, 0, vocabulary - 1)
        merged = {**defaults, **PRESETS.get(self.preset, {}), **self.given()}
        if self.presence_penalty is not None:
            merged["recent_penalty"] = 0.0  # The user's presence penalty replaces the model's own.
        names = [field.name for field in fields(SamplingParams)]
        return SamplingParams(**{name: merged[name] for name in names if name in merged})
