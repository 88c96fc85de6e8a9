"""No published weights are at hand, so the demo model stands in for them."""

import json
from dataclasses import replace

import pytest
from click.testing import CliRunner

from bonsai_mlx import BonsaiError, InputError
from bonsai_mlx.cli.commands import verify
from bonsai_mlx.diagnostics import known_answer
from bonsai_mlx.formats.matrix import QuantType
from bonsai_mlx.models.loading.opening import open_checkpoint
from bonsai_mlx.models.loading.synthetic import published_checkpoint

PROMPT = (
    "<|im_start|>user\nWhat color is grass?<|im_end|>\n"
    "<|im_start|>assistant\n<think>\n\n</think>\n\n"
)


def test_a_published_model_is_told_by_its_shape_and_quant_type():
    bonsai = known_answer.known_answer(published_checkpoint("renamed", "2-4b", QuantType.TERNARY))
    assert bonsai.model == "Bonsai 2 4B"
    with pytest.raises(InputError, match=r"No answer is known for other.*Bonsai 2 4B"):
        known_answer.known_answer(published_checkpoint("other", "4b", QuantType.TERNARY))


@pytest.mark.parametrize("wrong", [None, "prompt_ids", "answer_ids"])
def test_one_wrong_token_fails_the_check(monkeypatch, demo, wrong):
    ids = map(demo.tokenizer.encode, (PROMPT, "Grass is green."))
    config = open_checkpoint("demo").config
    known = known_answer.KnownAnswer("the demo", config, QuantType.TERNARY, PROMPT, *ids)
    if wrong:
        known = replace(known, **{wrong: [*getattr(known, wrong)[:-1], 7]})
    monkeypatch.setattr(known_answer, "KNOWN_ANSWERS", [known])
    done = CliRunner().invoke(verify.command, ["-m", "demo", "--known-answer", "--json"])
    outcome = json.loads(done.stdout)
    assert outcome["text"].endswith("Grass is green.") and outcome["passed"] == (not wrong)
    assert isinstance(done.exception, BonsaiError) if wrong else done.exit_code == 0
