"""Beam search over the scheduler. Each round is a one-token sequence for each beam, and the tree shares their pages."""

import secrets
from dataclasses import replace

from hicache.engine.request import Request
from hicache.engine.scheduler import Scheduler
from hicache.engine.sequence import Readout, Sequence
from hicache.engine.single import SingleSample, draw_once
from hicache.engine.variants import Binding
from hicache.errors import RequestError
from hicache.kernels.sampling import MAX_ALTERNATIVES
from hicache.radix.keys import Namespace
from hicache.sampler.beams import Beam, BeamSearch
from hicache.tiers.cache import Caching
from hicache.tiers.control import Task
from hicache.tiers.restore import Hits


def search_beams(
    request: Request, binding: Binding, readout: Readout | None, scheduler: Scheduler
) -> Task[tuple[list[Beam], Hits]]:
    """The best `n` replies, and the prompt's hits."""
    params, sampling, prompt = request.params, request.sampling, request.tokens
    width, reply_tokens = params.beam_width or 1, sampling.max_length - len(prompt)
    search = BeamSearch(request.rules, width, params.length_penalty, reply_tokens, sampling.stop_tokens)
    alternatives = min(max(width + len(sampling.stop_tokens), params.logprobs or 0), MAX_ALTERNATIVES)
    sampling = replace(sampling, logprobs=alternatives, ranks_edited=True)
    # Where the request may not use the cache, its beams share pages that nobody else can name.
    private = Namespace(secrets.token_bytes(len(binding.namespace.root)), binding.namespace.tenant)
    namespace, hits = binding.namespace if request.caching else private, None

    def tokens_of(beam: Beam) -> list[int]:
        return prompt + [sample.token for sample in beam.samples]

    def sequence_of(beam: Beam) -> Sequence:
        tokens = tokens_of(beam)
        own = replace(sampling, max_length=len(tokens) + 1)
        sequence = Sequence(tokens, own, namespace, SingleSample(), Caching.MEMORY, binding.adapter, beam.rules)
        if beam.samples:
            return replace(sequence, counts_as_request=False)
        return replace(sequence, caching=max(request.caching, Caching.MEMORY), readout=readout)

    try:
        while search.open:
            sequences = list(map(sequence_of, search.open))
            rankings = yield from draw_once(scheduler, sequences, is_urgent=bool(hits))
            hits = hits or sequences[0].hits
            for beam in search.advance(rankings):
                if beam.samples:
                    _forget_end(scheduler, namespace, tokens_of(beam))
            if not all(sequence.caching for sequence in sequences):  # a purge has covered it
                namespace = private
    finally:
        if root := scheduler.cache.placement.tree.roots.get(private):
            for top in list(root.children.values()):
                scheduler.cache.placement.forget(top)
    if not hits or len(search.ended) < params.n:
        raise RequestError(f"the constraints allow only {len(search.ended)} of the {params.n} replies", "n")
    return search.ended[: params.n], hits


def _forget_end(scheduler: Scheduler, namespace: Namespace, tokens: list[int]) -> None:
    """Every dropped beam would otherwise leave part of a page behind, and push out pages that matter."""
    placement, page_size = scheduler.cache.placement, scheduler.cache.page_size
    path = placement.tree.match(namespace, tokens)
    parent = placement.tree.end_of(namespace, path)
    rest = tuple(tokens[len(path) * page_size :])
    if parent and len(rest) < page_size and (end := parent.children.get(rest)):
        placement.forget(end)
