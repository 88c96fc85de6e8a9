"""Giving a published Bonsai model its YaRN back. Some converters, such as OxiBonsai's, drop it."""

import logging
from dataclasses import replace

from bonsai_mlx.models.loading.checkpoint import Checkpoint
from bonsai_mlx.models.published import published_yarn

log = logging.getLogger(__name__)


def restore_yarn(checkpoint: Checkpoint, *, never_stored: bool = False) -> Checkpoint:
    """A model is taken for a published one if it has that shape, and 1-bit or ternary weights.

    `never_stored` says that the file's format has no place for YaRN.
    """
    config = checkpoint.config
    if config.yarn or config.rope_divisors:
        return checkpoint
    yarn = published_yarn(config)
    if yarn and checkpoint.qtype.low_bit:
        log.info("%s has no YaRN settings; using the published Bonsai model's.", checkpoint.path)
        return replace(checkpoint, config=replace(config, yarn=yarn))
    if yarn or never_stored:
        log.warning("%s has no YaRN settings, so YaRN is off.", checkpoint.path)
    return checkpoint
