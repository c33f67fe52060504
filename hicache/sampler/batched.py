"""Sampling a whole batch where its logits are, in torch operations that never wait for the device."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch

from hicache.sampler.draw import Draw, Sample

_LEAST_TEMPERATURE = 1e-30


class Drawn(NamedTuple):
    tokens: torch.Tensor  # [rows]
    finite: torch.Tensor  # [rows]
    logprobs: torch.Tensor  # [rows, 1 + alternatives]: the drawn token's first. Empty if nobody asked.
    top_tokens: torch.Tensor  # [rows, alternatives]

    def samples(self, draws: Sequence[Draw]) -> list[Sample | None]:
        """For tensors on the host. None where the logits were not numbers."""
        samples: list[Sample | None] = []
        for draw, token, finite, logprobs, top in zip(draws, *(tensor.tolist() for tensor in self), strict=True):
            if finite and draw.logprobs is not None:
                samples.append(Sample(token, logprobs[0], tuple(zip(top, logprobs[1:], strict=True))[: draw.logprobs]))
            else:
                samples.append(Sample(token) if finite else None)
        return samples


def sample(logits: torch.Tensor, draws: Sequence[Draw], upload: Callable[[np.ndarray], torch.Tensor]) -> Drawn:
    """Picks the tokens that `hicache.sampler.cpu` would."""
    vocab_size = logits.shape[1]
    peaks, tokens = logits.max(dim=1, keepdim=True)
    if any(draw.temperature for draw in draws):
        settings = [(d.temperature, min(d.top_k or vocab_size, vocab_size), d.top_p, d.uniform) for d in draws]
        temperature, top_k, top_p, uniform = upload(np.array(settings, np.float64).T[..., None].copy())
        chances = ((logits - peaks) / temperature.clamp(_LEAST_TEMPERATURE, 1 / _LEAST_TEMPERATURE).float()).exp()
        if any(draw.top_k or draw.top_p < 1 for draw in draws):
            chances = _keep_likeliest(logits, chances, top_k.long(), top_p)
        cumulative = chances.cumsum(1, dtype=torch.float64)
        drawn = torch.searchsorted(cumulative, uniform * cumulative[:, -1:], right=True).clamp(max=vocab_size - 1)
        tokens = torch.where(temperature > 0, drawn, tokens)
    logprobs, top_tokens = logits[:, :0], tokens[:, :0]
    if wanted := [draw.logprobs for draw in draws if draw.logprobs is not None]:
        top_tokens = logits.topk(min(max(wanted), vocab_size)).indices
        logprobs = logits.log_softmax(1).gather(1, torch.cat([tokens, top_tokens], 1))
    return Drawn(tokens[:, 0], peaks[:, 0].isfinite(), logprobs, top_tokens)


def _keep_likeliest(
    logits: torch.Tensor, chances: torch.Tensor, top_k: torch.Tensor, top_p: torch.Tensor
) -> torch.Tensor:
    descending, order = logits.sort(dim=1, descending=True)
    cumulative = (chances.gather(1, order) * (descending >= descending.gather(1, top_k - 1))).cumsum(
        1, dtype=torch.float64
    )
    last_kept = torch.searchsorted(cumulative, top_p * cumulative[:, -1:]).clamp(max=logits.shape[1] - 1)
    return chances * (logits >= descending.gather(1, last_kept))
