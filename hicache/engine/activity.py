"""What has happened to requests: latencies, recent history for each tenant, and the trace."""

import threading
import time
from collections import OrderedDict, deque
from contextlib import ExitStack
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal, get_args

from prometheus_client import CollectorRegistry, Counter, Histogram

from hicache.engine.output import Result, Sink
from hicache.engine.request import Request
from hicache.engine.trace_file import TraceFile
from hicache.errors import HicacheError

Ending = Literal["finished", "cancelled", "failed"]

PERIOD_S = 5
_PERIODS = 720
_RECENT_REQUESTS = 50
_MAX_TENANTS = 256
_BUCKETS_S = [base * 10.0**power for power in range(-3, 3) for base in (1, 1.5, 2.5, 4, 6)]


@dataclass(frozen=True)
class Served:
    """A request that has ended. It holds no tokens and no text."""

    time_s: float  # of its arrival, since 1970
    ending: Ending
    prompt_tokens: int
    cached_tokens_by_tier: dict[str, int]
    completion_tokens: int
    first_token_s: float | None
    total_s: float


@dataclass
class Period:
    """Totals of the requests whose first token came in it."""

    time_s: int
    requests: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    first_token_s: float = 0.0
    slowest_first_token_s: float = 0.0


@dataclass
class _History:
    requests: deque[Served] = field(default_factory=lambda: deque(maxlen=_RECENT_REQUESTS))
    periods: deque[Period] = field(default_factory=lambda: deque(maxlen=_PERIODS))

    def note_first_token(self, piece: Result, seconds: float) -> None:
        start_s = int(time.time()) // PERIOD_S * PERIOD_S
        if not self.periods or self.periods[-1].time_s != start_s:
            self.periods.append(Period(start_s))
        period = self.periods[-1]
        period.requests += 1
        period.prompt_tokens += piece.prompt_tokens
        period.cached_tokens += piece.cached_tokens
        period.first_token_s += seconds
        period.slowest_first_token_s = max(period.slowest_first_token_s, seconds)


class Activity:
    def __init__(self, trace_path: Path | None, page_size: int, cleanup: ExitStack) -> None:
        self.registry = CollectorRegistry()
        self._first_token = self._histogram("time_to_first_token_seconds", "From a request's arrival.")
        self._each_token = self._histogram("time_per_output_token_seconds", "A request's mean, after its first token.")
        self._whole = self._histogram("request_duration_seconds", "Of requests that finished.")
        self._endings = Counter("hicache_requests", "Requests that have ended.", ["ending"], registry=self.registry)
        for ending in get_args(Ending):
            self._endings.labels(ending)
        self._lock = threading.Lock()
        self._everyone = _History()
        self._tenants: OrderedDict[bytes, _History] = OrderedDict()
        self._trace = cleanup.enter_context(TraceFile(trace_path, page_size)) if trace_path else None

    def watch(self, request: Request, sink: Sink) -> "Watch":
        return Watch(self, request, sink)

    def history(self, tenant: bytes | None) -> dict[str, Any]:
        """Of one tenant, by its opaque id, or with None of all."""
        with self._lock:
            history = self._everyone if tenant is None else self._tenants.get(tenant, _History())
            requests, periods = list(history.requests), [dict(vars(period)) for period in history.periods]
        return {"requests": list(map(asdict, requests)), "periods": periods}

    def note_first_token(self, request: Request, piece: Result, seconds: float) -> None:
        self._first_token.observe(seconds)
        with self._lock:
            for history in self._histories(request):
                history.note_first_token(piece, seconds)

    def note_end(self, request: Request, served: Served, reply: list[int]) -> None:
        self._endings.labels(served.ending).inc()
        if served.ending == "finished":
            self._whole.observe(served.total_s)
        if served.ending == "finished" and served.first_token_s and len(reply) > 1:
            self._each_token.observe((served.total_s - served.first_token_s) / (len(reply) - 1))
        with self._lock:
            for history in self._histories(request):
                history.requests.append(served)
        if self._trace and reply:
            self._trace.add(served.time_s, request.namespace, request.tokens, reply)

    def _histories(self, request: Request) -> list[_History]:
        tenant = request.namespace.tenant
        self._tenants[tenant] = self._tenants.get(tenant) or _History()
        self._tenants.move_to_end(tenant)
        if len(self._tenants) > _MAX_TENANTS:
            self._tenants.popitem(last=False)
        return [self._everyone, self._tenants[tenant]]

    def _histogram(self, name: str, description: str) -> Histogram:
        buckets = [round(bound, 4) for bound in _BUCKETS_S]
        return Histogram(f"hicache_{name}", description, buckets=buckets, registry=self.registry)


class Watch:
    """A sink that notes what passes through it. Only the engine's thread may call it, or `cancel`."""

    def __init__(self, activity: Activity, request: Request, sink: Sink) -> None:
        self._activity, self._request, self._sink = activity, request, sink
        self._time_s, self._start_s = time.time(), time.perf_counter()
        self._first_token_s: float | None = None
        self._hits: dict[str, int] = {}
        self._reply: list[int] = []  # of the first choice
        self._completion_tokens = 0
        self._open_choices = request.params.n

    def __call__(self, piece: Result | HicacheError) -> None:
        if isinstance(piece, HicacheError):
            self._end("failed")
        elif self._open_choices:
            if self._first_token_s is None:
                self._first_token_s, self._hits = time.perf_counter() - self._start_s, piece.cached_tokens_by_tier
                self._activity.note_first_token(self._request, piece, self._first_token_s)
            self._completion_tokens += len(piece.token_ids)
            self._reply += [] if piece.index else piece.token_ids
            if piece.finish_reason and self._open_choices == 1:
                self._end("finished")
            elif piece.finish_reason:
                self._open_choices -= 1
        self._sink(piece)

    def cancel(self) -> None:
        """Does nothing if the request has ended."""
        self._end("cancelled")

    def _end(self, ending: Ending) -> None:
        if self._open_choices:
            self._open_choices = 0
            tokens, total_s = len(self._request.tokens), time.perf_counter() - self._start_s
            served = Served(
                self._time_s, ending, tokens, self._hits, self._completion_tokens, self._first_token_s, total_s
            )
            self._activity.note_end(self._request, served, self._reply)
