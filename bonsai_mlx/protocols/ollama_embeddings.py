"""Ollama's /api/embed, and the older /api/embeddings."""

from bonsai_mlx.base.errors import InputError
from bonsai_mlx.engine.embedding import Embeddings
from bonsai_mlx.protocols.body import Body
from bonsai_mlx.protocols.fields import MAX_INPUTS
from bonsai_mlx.protocols.ollama import Stopwatch
from bonsai_mlx.protocols.request import Json


class OllamaEmbed:
    """A request to /api/embed. With no text, it only loads the model."""

    _input_field = "input"

    def __init__(self, body: Body, model: str, stopwatch: Stopwatch) -> None:
        given = body.raw(self._input_field, "")
        self.texts = given if isinstance(given, list) else [] if given == "" else [given]
        if len(self.texts) > MAX_INPUTS or not all(isinstance(text, str) for text in self.texts):
            raise InputError(
                f"{self._input_field} must be a string, or an array of at most {MAX_INPUTS:,}."
            )
        self.dimensions = body.take("dimensions", int, 0) or None
        self.truncate = body.take("truncate", bool, True)
        body.ignore("options")
        self._model, self._stopwatch = model, stopwatch

    def response(self, job: Embeddings) -> Json:
        vectors = [vector.tolist() for vector in job.vectors()]
        counts = self._stopwatch.durations() | {"prompt_eval_count": job.tokens}
        return {"model": self._model, "embeddings": vectors} | counts


class OllamaOlderEmbed(OllamaEmbed):
    """A request to /api/embeddings, which has one text."""

    _input_field = "prompt"

    def __init__(self, body: Body, model: str, stopwatch: Stopwatch) -> None:
        if isinstance(body.peek("prompt"), list):
            raise InputError("prompt must be a string. Send several texts to /api/embed.")
        super().__init__(body, model, stopwatch)

    def response(self, job: Embeddings) -> Json:
        return {"embedding": [value for vector in job.vectors() for value in vector.tolist()]}
