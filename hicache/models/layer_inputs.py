"""Gemma 4's embeddings for each layer: a second table, of which each layer gates in its own columns."""

from collections.abc import Callable
from dataclasses import replace
from typing import Generic

from hicache.kernels.interface import Matrix, Ops, Rows
from hicache.models.modules import Builder


class LayerInputs(Generic[Matrix]):
    def __init__(self, root: Builder[Matrix]) -> None:
        spec = root.spec
        self._size, self._hidden_size, width = (
            spec.layer_input_size,
            spec.hidden_size,
            spec.layers * spec.layer_input_size,
        )
        self._activation = replace(spec.activation, gated=False)
        self._table = root.table("embed_tokens_per_layer", spec.vocab_size, width)
        self._projection = root.projection({"per_layer_model_projection": width}, spec.hidden_size)
        self._norm = root.norm("per_layer_projection_norm", self._size)
        self._layers = [
            (
                layer.projection({"per_layer_input_gate": self._size}, spec.hidden_size),
                layer.projection({"per_layer_projection": spec.hidden_size}, self._size),
                layer.norm("post_per_layer_input_norm", spec.hidden_size),
            )
            for layer in (root.under(f"{spec.names.layers}.{index}") for index in range(spec.layers))
        ]

    def __call__(self, ops: Ops[Rows, Matrix], embedded: Rows) -> Callable[[Rows, int], Rows]:
        """The result adds a layer's input to the residual stream."""
        looked_up = ops.scale(ops.embed(self._table), self._size**0.5)
        projected = ops.scale(ops.linear(embedded, self._projection), self._hidden_size**-0.5)

        def add_input(residual: Rows, layer: int) -> Rows:
            (gate, output, norm), columns = self._layers[layer], (range(layer * self._size, (layer + 1) * self._size),)
            both = ops.add(ops.normalise(ops.take(projected, columns), self._norm), ops.take(looked_up, columns))
            gated = ops.multiply(ops.scale(both, 2**-0.5), ops.activate(ops.linear(residual, gate), self._activation))
            return ops.add(residual, ops.normalise(ops.linear(gated, output), norm))

        return add_input
