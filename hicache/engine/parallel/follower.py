"""The program of every rank but the first: it answers the first's calls, and ends when that does."""

import os
import signal
import sys
import threading
import traceback
from contextlib import ExitStack, suppress
from multiprocessing.connection import Connection
from typing import Any

from hicache.engine.model import ModelInfo
from hicache.engine.parallel.rank import Rank
from hicache.errors import HicacheError
from hicache.workers import Workers

_THREADS = 12  # a step, and a copy for each of the first rank's threads that can ask for one


def main(connection: "Connection[Any, Any]") -> None:
    for stop in (signal.SIGINT, signal.SIGTERM):  # the first rank needs the others while it drains
        signal.signal(stop, signal.SIG_IGN)
    sending = threading.Lock()

    def answer(number: int, method: str, arguments: tuple[Any, ...]) -> None:
        try:
            result = getattr(rank, method)(*arguments)
            with sending:
                connection.send((number, result))
        except Exception as error:
            give_up(error)

    def give_up(error: Exception) -> None:
        """The others may be waiting for this rank in a sum, and only its death frees them."""
        if not isinstance(error, HicacheError):
            traceback.print_exception(error)
        with sending, suppress(OSError):
            connection.send((None, str(error) or repr(error)))
        os._exit(1)

    try:
        config, share, arena = connection.recv()
        rank, threads = Rank(config, ModelInfo.load(config), share, arena, ExitStack()), Workers(_THREADS, "rank")
        while True:
            threads.submit(answer, *connection.recv())
    except (EOFError, ConnectionError):
        os._exit(0)
    except Exception as error:
        give_up(error)


if __name__ == "__main__":
    main(Connection(int(sys.argv[1])))
