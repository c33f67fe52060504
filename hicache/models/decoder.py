"""The transformer decoder."""

from typing import Generic

from hicache import progress
from hicache.kernels.interface import Backend, Matrix, Norm, Ops, Rows
from hicache.models.modules import Builder, Modules, Tensors
from hicache.models.parts import Block, MixtureOfExperts, Mlp, NormalisedResult, Projected, SelfAttention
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
        self._blocks: list[tuple[Norm, Block[Matrix]]] = []
        for index in progress.count("Loading the weights: layer", spec.layers):
            self._blocks += _layer(root.under(f"{names.layers}.{index}"), index)
        self._norm = root.norm(names.final_norm, spec.hidden_size)

    def __call__(self, ops: Ops[Rows, Matrix]) -> Rows:
        hidden = ops.embed(self._embedding)
        if self._embedding_scale:
            hidden = ops.scale(hidden, self._embedding_scale)
        if self._positions is not None:
            hidden = ops.add(hidden, ops.embed_positions(self._positions))
        for norm, block in self._blocks:
            hidden = block(ops, hidden, ops.normalise(hidden, norm))
        states = ops.normalise(hidden, self._norm)
        ops.report(states)
        return ops.linear(ops.last_rows(states), self._head)


def _layer(layer: Builder[Matrix], index: int) -> list[tuple[Norm, Block[Matrix]]]:
    spec, names = layer.spec, layer.spec.names

    def with_norms(block: Projected[Matrix], norm_names: tuple[str, ...]) -> tuple[Norm, Block[Matrix]]:
        before, *after = (layer.norm(name, spec.hidden_size) for name in norm_names)
        return before, NormalisedResult(block, *after) if after else block

    attention = with_norms(SelfAttention(layer.under(names.attention), index), names.attention_norms)
    if spec.experts and index not in spec.experts.dense_layers:
        mixture = MixtureOfExperts(layer.under(names.mlp), spec.experts)
        return [attention, (layer.norm(names.mlp_norms[0], spec.hidden_size), mixture)]
    return [attention, with_norms(Mlp(layer.under(names.mlp)), names.mlp_norms)]
