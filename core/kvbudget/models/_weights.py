"""The parameter tensors that one rank loads."""

from collections.abc import Iterable, Iterator, Mapping
from itertools import accumulate, pairwise

import attrs

from kvbudget._errors import UnsupportedError
from kvbudget._units import round_up
from kvbudget.models._checkpoint import Checkpoint, Section
from kvbudget.models._model import Model
from kvbudget.models._parts import Matrix, Part, Shard, Split
from kvbudget.models._quantization import Format, Quantization

# A layer's saved size may differ from the count by scales and packing, but not by these factors.
_PLAUSIBLE_RATIOS = (0.6, 1.6)
_PLAUSIBLE_RATIOS_OF_UNKNOWN_FORMAT = (0.05, 1.6)


def shards(model: Model, split: Split) -> dict[Part, Shard]:
    return {part: part.shard(model.hidden, split) for part in model.parts}


def vocab_rows(model: Model, split: Split) -> int:
    """The rows of the embedding that one rank holds."""
    return round_up(round_up(model.vocab, split.vocab_multiple), split.ranks) // split.ranks


@attrs.frozen(kw_only=True, eq=False, repr=False, slots=False)
class Weights:
    """Sizes a model's sections from its config, and to a checkpoint's sizes where there is one.

    A checkpoint says how large each section is, and the config says what share a rank holds.
    ``mismatch`` says why a checkpoint that was there is not used.
    """

    model: Model
    quantization: Quantization | None
    checkpoint: Checkpoint | None
    element_bytes: int
    mismatch: str | None = None

    def quantized_matrices(self, split: Split) -> Iterator[tuple[Matrix, Format]]:
        """One rank's share of each quantized matrix of the layers."""
        if self.quantization:
            shares = shards(self.model, split)
            for index, layer in enumerate(self.model.layers):
                for matrix in (each for part in layer for each in shares[part].matrices):
                    if chosen := self.quantization.format_of(index, matrix.name):
                        yield matrix, chosen

    def on_rank(self, sections: Iterable[Section], split: Split) -> Iterator[int]:
        """The bytes of each tensor in ``sections``. A layer's small tensors count as one."""
        shares = shards(self.model, split)
        wholes = shards(self.model, Split()) if self.checkpoint else {}
        rows = vocab_rows(self.model, split)
        alike: dict[object, list[int]] = {}
        for section in sections:
            # A quantization config may treat each layer differently.
            plain_layer = isinstance(section, int) and not self.quantization
            sort = self.model.layers[int(section)] if plain_layer else section
            if sort not in alike:
                alike[sort] = self._counted(section, shares, split, rows)
            tensors = alike[sort]
            saved = self._saved_bytes(section)
            if saved and tensors:
                counted = sum(self._counted(section, wholes, Split(), self.model.vocab))
                tensors = _resized(tensors, sum(tensors) * saved // counted)
            yield from filter(None, tensors)

    @property
    def spare_head_bytes(self) -> int:
        """The size of an output head that is saved beside the embedding that it is tied to."""
        if not (self.checkpoint and self.model.tied):
            return 0
        head = self.checkpoint.nbytes("head", self.element_bytes)
        return head if head <= self.checkpoint.nbytes("embedding", self.element_bytes) else 0

    def _saved_bytes(self, section: Section) -> int:
        if not self.checkpoint:
            return 0
        saved = self.checkpoint.nbytes(section, self.element_bytes)
        if section == "embedding" and self.model.tied:
            # Of two tied tensors safetensors keeps one, which may be the head.
            saved += self.checkpoint.nbytes("head", self.element_bytes) - self.spare_head_bytes
        return saved

    def _counted(
        self, section: Section, shares: Mapping[Part, Shard], split: Split, rows: int
    ) -> list[int]:
        model, element, ranks = self.model, self.element_bytes, split.ranks
        if isinstance(section, int):
            layer = [shares[part] for part in model.layers[section]]
            matrices = (each for shard in layer for each in shard.matrices)
            tensors = [nbytes for each in matrices for nbytes in self._tensors(section, each)]
            return [*tensors, element * sum(shard.plain_elements for shard in layer)]
        if section == "embedding":
            unsplit = model.position_elements + model.hidden * model.family.final_norm_vectors
            tables = (rows * model.embedding_width, unsplit, model.layer_input_elements // ranks)
            return [element * elements for elements in tables]
        if section == "head":
            head = self._tensors(None, Matrix("lm_head", rows, model.embedding_width))
            return [*head, element * rows * model.family.head_bias]
        if model.tower is None:
            return []
        whole = model.tower.unsplit_elements
        return [element * (model.tower.elements - whole) // split.tower_ranks, element * whole]

    def _tensors(self, layer: int | None, matrix: Matrix) -> tuple[int, ...]:
        if self.quantization and (chosen := self.quantization.format_of(layer, matrix.name)):
            return chosen.tensors(matrix)
        return (matrix.outputs * matrix.inputs * matrix.copies * self.element_bytes,)


def _resized(tensors: list[int], total: int) -> list[int]:
    """A slight difference is in one tensor, so that an allocator rounds the rest as it would."""
    counted = sum(tensors)
    if abs(total - counted) * 100 > max(tensors):
        ends = [end * total // counted for end in accumulate(tensors, initial=0)]
        return [end - start for start, end in pairwise(ends)]
    changed = len(tensors) - 1 if total > counted else tensors.index(max(tensors))
    return [size + (total - counted) * (at == changed) for at, size in enumerate(tensors)]


def count_weights(
    model: Model,
    element_bytes: int,
    quantization: Quantization | None = None,
    checkpoint: Checkpoint | None = None,
) -> Weights:
    """Size a model by its checkpoint if that is the model's own, and otherwise by its config."""
    counted = Weights(
        model=model, quantization=quantization, checkpoint=None, element_bytes=element_bytes
    )
    mismatch = _mismatch(counted, checkpoint) if checkpoint else None
    if checkpoint and not mismatch:
        return attrs.evolve(counted, checkpoint=checkpoint)
    if quantization and quantization.unknown:
        raise UnsupportedError(
            f"the size of {quantization.unknown} weights cannot be counted from a config; "
            "plan from the Hub id, or from a folder with the safetensors files"
        )
    return attrs.evolve(counted, mismatch=mismatch)


def _mismatch(counted: Weights, checkpoint: Checkpoint) -> str | None:
    layers, element = range(len(counted.model.layers)), counted.element_bytes
    saved = [checkpoint.nbytes(layer, element) for layer in layers]
    if not all(saved):
        return f"the safetensors files lack some of its {len(layers)} layers"
    unknown = counted.quantization and counted.quantization.unknown
    least, most = _PLAUSIBLE_RATIOS_OF_UNKNOWN_FORMAT if unknown else _PLAUSIBLE_RATIOS
    if not least <= sum(saved) / sum(counted.on_rank(layers, Split())) <= most:
        return "the layers in the safetensors files are not of this model's size"
    return None
