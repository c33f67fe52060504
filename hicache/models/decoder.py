"""The transformer decoder."""

from dataclasses import dataclass
from typing import Generic

import torch

from hicache import progress
from hicache.kernels.interface import Activation, Backend, Matrix, Norm, Ops, Rows
from hicache.models.layer_inputs import LayerInputs
from hicache.models.mixers import mixer
from hicache.models.mixtures import ExpertsBesideMlp, MixtureOfExperts, WithSharedExpert
from hicache.models.modules import Builder, Modules, Tensors
from hicache.models.parts import Block, Mlp, NormalisedResult, Projected
from hicache.models.spec import ModelSpec

HEAD = "lm_head"


class Decoder(Generic[Matrix]):
    """Embeddings, then blocks that each add to the residual stream from a normalised copy of it."""

    def __init__(self, spec: ModelSpec, tensors: Tensors, backend: Backend[Matrix]) -> None:
        self.modules: Modules[Matrix] = Modules()
        names, builder = spec.names, Builder(spec, tensors, backend, self.modules)
        root = builder.under(names.root)
        # The largest tensors come first, while there is the most room for a second copy.
        self._embedding = self._head = root.table(names.embedding, spec.vocab_size)
        if not spec.tied_embeddings or tensors.has(HEAD):  # as in Transformers, a head that differs is used
            self._head = builder.table(HEAD, spec.vocab_size)
        self._embedding_scale = spec.embedding_scale
        self._positions = root.table(names.positions, spec.learned_positions) if spec.learned_positions else None
        self._layer_inputs = LayerInputs(root) if spec.layer_input_size else None
        self._layers = [
            _layer(root.under(f"{names.layers}.{index}"), index)
            for index in progress.count("Loading the weights: layer", spec.layers)
        ]
        self._norm = root.norm(names.final_norm, spec.hidden_size)
        self._logit_cap = Activation("tanh", gated=False, slope=1 / spec.logit_cap) if spec.logit_cap else None

    def __call__(self, ops: Ops[Rows, Matrix]) -> Rows:
        hidden = ops.embed(self._embedding)
        if self._embedding_scale:
            hidden = ops.scale(hidden, self._embedding_scale)
        if self._positions is not None:
            hidden = ops.add(hidden, ops.embed_positions(self._positions))
        add_input = self._layer_inputs(ops, hidden) if self._layer_inputs else None
        for index, layer in enumerate(self._layers):
            for norm, block in layer.blocks:
                hidden = block(ops, hidden, ops.normalise(hidden, norm))
            if add_input:
                hidden = add_input(hidden, index)
            if layer.scale is not None:
                hidden = ops.scale(hidden, layer.scale)
        states = ops.normalise(hidden, self._norm)
        ops.report(states)
        logits = ops.linear(ops.last_rows(states), self._head)
        return ops.activate(logits, self._logit_cap) if self._logit_cap else logits


@dataclass(frozen=True)
class _Layer(Generic[Matrix]):
    blocks: list[tuple[Norm, Block[Matrix]]]
    scale: torch.Tensor | None


def _layer(layer: Builder[Matrix], index: int) -> _Layer[Matrix]:
    spec, names = layer.spec, layer.spec.names
    attention = _normalised(layer, mixer(layer, index), names.attention_norms[1:])
    blocks = [
        (layer.norm(names.attention_norms[0], spec.hidden_size), attention),
        (layer.norm(names.mlp_norms[0], spec.hidden_size), _feed_forward(layer, index)),
    ]
    return _Layer(blocks, layer.vector("layer_scalar", 1) if spec.layer_scales else None)


def _feed_forward(layer: Builder[Matrix], index: int) -> Block[Matrix]:
    spec, builder = layer.spec, layer.under(layer.spec.names.mlp)
    size = spec.shared_mlp_size if spec.shared_mlp_size and spec.shares_kv(index) else spec.mlp_size
    if not spec.experts or index in spec.experts.dense_layers:
        return _normalised(layer, Mlp(builder, size), spec.names.mlp_norms[1:])
    if spec.experts.beside_mlp:
        return ExpertsBesideMlp(layer, spec.experts, Mlp(builder, size))
    return (WithSharedExpert if spec.experts.shared_size else MixtureOfExperts)(builder, spec.experts)


def _normalised(layer: Builder[Matrix], block: Projected[Matrix], norm_names: tuple[str, ...]) -> Block[Matrix]:
    return NormalisedResult(block, layer.norm(norm_names[0], layer.spec.hidden_size)) if norm_names else block
