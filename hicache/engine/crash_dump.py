"""The scheduler's state as JSON, for a post-mortem. It holds lengths and counts, never tokens or text."""

import json
import logging
import os
import sys
import time
import traceback
from pathlib import Path

from hicache.engine.scheduler import Scheduler

logger = logging.getLogger(__name__)


def write_crash_dump(folder: Path, reason: str, scheduler: Scheduler) -> None:
    running = [
        {
            "tokens": len(sequence.tokens),
            "max_length": sequence.sampling.max_length,
            "computed": seat.computed,
            "scheduled": seat.scheduled,
            "waiting_for_kv": seat.waiting_for_kv,
            "pages": len(seat.lease.pages),
            "shared_pages": len(seat.lease.path),
        }
        for sequence, seat in list(scheduler.running.items())
    ]
    state = {
        "reason": reason,
        "traceback": traceback.format_tb(sys.exc_info()[2]),
        "threads": [traceback.format_stack(frame) for frame in sys._current_frames().values()],
        "running": running,
        "waiting": [{"tokens": len(sequence.tokens)} for sequence in list(scheduler.waiting)],
        "stats": scheduler.stats(),
    }
    path = folder.expanduser() / f"hicache-crash-{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}.json"
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(state, indent=1))
        logger.error("The scheduler's state is in %s", path)
    except OSError as error:
        logger.error("Could not write %s: %s", path, error)
