"""Progress through a model's first run on a GPU, which compiles for up to a minute."""

import logging
import time
from collections.abc import Iterator, Sequence
from typing import TypeVar

log = logging.getLogger(__name__)

INTERVAL = 2.0  # Seconds between lines, so that quick work says nothing.

Item = TypeVar("Item")


def with_progress(message: str, items: Sequence[Item]) -> Iterator[Item]:
    """Yield the items, and now and then log `message` with the count done and the total."""
    last = time.monotonic()
    for done, item in enumerate(items, 1):
        yield item
        if time.monotonic() - last >= INTERVAL:
            log.info(message, done, len(items))
            last = time.monotonic()
