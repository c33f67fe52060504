"""The caller's end of a call: one request or a batch, each with its choices."""

from collections.abc import Iterable, Sequence
from functools import partial

from hicache.engine.core import Core
from hicache.engine.output import Result, Sink
from hicache.engine.request import Request
from hicache.errors import HicacheError


class Reply:
    """Its pieces are numbered across the batch: each prompt's choices in turn."""

    def __init__(self, core: Core, requests: Sequence[Request], deliver: Sink) -> None:
        self.requests = requests
        self.open_choices = 0
        self._generations = []
        for request in requests:
            self._generations.append(core.submit(request, partial(_renumber, self.open_choices, deliver)))
            self.open_choices += request.params.n

    def receive(self, piece: Result | HicacheError) -> Result:
        """Each delivery must pass through here, on the caller's own thread."""
        if isinstance(piece, HicacheError):
            self.cancel()
            raise piece
        self.open_choices -= bool(piece.finish_reason)
        return piece

    def cancel(self) -> None:
        for generation in self._generations if self.open_choices else ():
            generation.cancel()
        self.open_choices = 0


def join_choices(pieces: Iterable[Result]) -> list[Result]:
    by_index: dict[int, list[Result]] = {}
    for piece in pieces:
        by_index.setdefault(piece.index, []).append(piece)
    return [Result.join(by_index[index]) for index in sorted(by_index)]


def _renumber(first_index: int, deliver: Sink, piece: Result | HicacheError) -> None:
    if isinstance(piece, Result):
        piece.index += first_index
    deliver(piece)
