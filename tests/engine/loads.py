"""Mixes of requests and drafts, which tests count the work of, and scripts/scaling.py times."""

from bonsai_mlx.engine.embedding import Embeddings
from bonsai_mlx.engine.options import Options
from bonsai_mlx.engine.speculative.drafter import Drafter
from bonsai_mlx.protocols.body import Body
from bonsai_mlx.protocols.dispatch import generations
from bonsai_mlx.protocols.openai import TextCompletion
from tests.helpers import engine_of, in_memory, token_ids
from tests.random_hybrid import random_hybrid


class Oracle(Drafter):
    """A drafter that knows the reply, and gets some of it wrong."""

    def __init__(self, whole, rng):
        super().__init__()
        self.whole, self.rng = whole, rng

    def propose(self, tokens, count):
        return [t if self.rng.random() < 0.8 else 5 for t in self.whole[len(tokens) :][:count]]

    def draft(self, tokens, costs, load, limit):
        return self.propose(tokens, min(limit, self.rng.randrange(8)))


def embed_among_completions(most):
    """Embed a text that needs all the KV memory, while up to `most` short completions keep coming.

    Return how many had come by its end.
    """
    engine = engine_of(
        in_memory(random_hybrid(), backend="cpu", threads=1, context=960, kv_memory=2)
    )
    short = Options.parse({"max_tokens": 6, "ignore_eos": True})
    embedding, came = Embeddings(engine, [token_ids(900)]), 0
    while not embedding.done:
        if came < most and len(engine.core.requests) < 4:
            engine.core.add(engine.generation(token_ids(9, came), short))
            came += 1
            engine.core.step()
            if came == 1:
                embedding.start()
        engine.core.step()
    return came


def score_answers(engine, question, answers):
    """What lm-eval sends for one question. Return the server's answer."""
    prompts = [[*question, n, n, n] for n in range(answers)]
    body = Body({"prompt": prompts, "echo": True, "logprobs": 1, "max_tokens": 1, "temperature": 0})
    request = TextCompletion(body, "m", engine.tokenizer)
    return request.response(engine.all_replies(generations(request, engine, Options())))
