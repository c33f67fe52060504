"""Start-up progress, through the log."""

import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager

logger = logging.getLogger("hicache")


@contextmanager
def if_slow(message: str, after_s: float = 1.0) -> Iterator[None]:
    """Say what is going on if it takes long enough for someone to wonder."""
    # As a warning it also reaches programs that have not set up logging.
    timer = threading.Timer(after_s, logger.warning, [message])
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
