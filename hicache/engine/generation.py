"""One request from its submission to its end: a sequence for each choice, or a search over beams."""

from concurrent.futures import Future
from dataclasses import replace

from hicache.engine.activity import Watch
from hicache.engine.beams import search_beams
from hicache.engine.loop import StepLoop
from hicache.engine.output import ReplyWriter
from hicache.engine.request import Request
from hicache.engine.scheduler import Scheduler
from hicache.engine.sequence import Sequence
from hicache.engine.tokenizer import Tokenizer
from hicache.engine.variants import Variants
from hicache.errors import HicacheError
from hicache.sampler.draw import Sample
from hicache.tiers.control import Task


class Generation:
    def __init__(self, request: Request, sink: Watch, tokenizer: Tokenizer, variants: Variants, loop: StepLoop) -> None:
        self._request, self._sink, self._variants, self._loop = request, sink, variants, loop
        self._writers = [ReplyWriter(request, index, tokenizer, sink) for index in range(request.params.n)]
        self._sequences: list[Sequence] = []
        self._future = loop.run(self._search) if request.params.beam_width else loop.call(self._start)
        self._future.add_done_callback(self._report_failure)

    def cancel(self) -> None:
        """From any thread, at any time."""
        self._future.cancel()
        self._loop.post(self._stop)

    def _start(self, scheduler: Scheduler) -> None:
        request, (namespace, adapter) = self._request, self._variants.bind(self._request.options)
        for choice, writer in enumerate(self._writers):
            sampling, rules = replace(request.sampling, choice=choice), [rule.fork() for rule in request.rules]
            sequence = Sequence(list(request.tokens), sampling, namespace, writer, request.caching, adapter, rules)
            sequence.readout, sequence.counts_as_request = writer.readout, not choice
            self._sequences.append(sequence)
            scheduler.add(sequence)

    def _search(self, scheduler: Scheduler) -> Task[None]:
        request, readout, wanted = self._request, self._writers[0].readout, self._request.params.logprobs
        beams, hits = yield from search_beams(request, self._variants.bind(request.options), readout, scheduler)
        for writer, beam in zip(self._writers, beams, strict=True):
            writer.readout = readout
            for length, sample in enumerate(beam.samples, len(request.tokens) + 1):
                shown = (
                    Sample(sample.token)
                    if wanted is None
                    else replace(sample, top_logprobs=sample.top_logprobs[:wanted])
                )
                writer.on_sample(shown, hits, request.sampling.finish_reason(sample.token, length))

    def _stop(self, scheduler: Scheduler) -> None:
        for sequence in self._sequences:
            scheduler.remove(sequence)
        self._sink.cancel()

    def _report_failure(self, future: Future[None]) -> None:
        if not future.cancelled() and isinstance(error := future.exception(), HicacheError):
            self._sink(error)
