"""The parameter tensors that one rank loads."""

from collections.abc import Iterator, Mapping
from itertools import accumulate, pairwise

import attrs

from kvbudget._errors import InputError, UnsupportedError
from kvbudget._layout.groups import round_up
from kvbudget.planning._models.checkpoint import Checkpoint, Section
from kvbudget.planning._models.model import Model
from kvbudget.planning._models.parts import Matrix, Part, Shard, Split
from kvbudget.planning._models.quantization import Quantization

VOCAB_PADDING = 64


def shards(model: Model, split: Split) -> dict[Part, Shard]:
    return {part: part.shard(model.hidden, split) for part in model.parts}


def vocab_rows(model: Model, ranks: int) -> int:
    """The rows of the embedding that one rank holds."""
    return round_up(round_up(model.vocab, VOCAB_PADDING), ranks) // ranks


@attrs.frozen(kw_only=True, eq=False, repr=False)
class Weights:
    """Sizes a model's sections from its config, and to a checkpoint's sizes where there is one.

    A checkpoint says how large each section is, and the config says what share a rank holds.
    """

    model: Model
    quantization: Quantization | None
    checkpoint: Checkpoint | None
    element_bytes: int

    def __attrs_post_init__(self) -> None:
        if self.quantization and self.quantization.unknown and not self.checkpoint:
            raise UnsupportedError(
                f"the size of {self.quantization.unknown} weights cannot be counted from a config; "
                "plan from the Hub id, or from a folder with the safetensors files"
            )

    def on_rank(self, sections: list[Section], split: Split) -> Iterator[int]:
        """The bytes of each tensor in ``sections``. A layer's small tensors count as one."""
        shares = shards(self.model, split)
        wholes = shards(self.model, Split()) if self.checkpoint else {}
        rows = vocab_rows(self.model, split.ranks)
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
                ends = [end * saved // counted for end in accumulate(tensors, initial=0)]
                tensors = [end - start for start, end in pairwise(ends)]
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
            matrices = [
                self._nbytes(section, each, ranks) for shard in layer for each in shard.matrices
            ]
            return [*matrices, element * sum(shard.plain_elements for shard in layer)]
        if section == "embedding":
            unsplit = model.position_elements + model.hidden * model.family.final_norm_vectors
            tables = (rows * model.embedding_width, unsplit, model.layer_input_elements // ranks)
            return [element * elements for elements in tables]
        if section == "head":
            head = self._nbytes(None, Matrix("lm_head", rows, model.embedding_width), ranks)
            return [head, element * rows * model.family.head_bias]
        return [element * model.tower.elements // split.tower_ranks] if model.tower else []

    def _nbytes(self, layer: int | None, matrix: Matrix, ranks: int) -> int:
        chosen = self.quantization and self.quantization.format_of(layer, matrix.name)
        if not chosen:
            return matrix.outputs * matrix.inputs * matrix.copies * self.element_bytes
        if ranks > 1 and chosen.is_cut_by(matrix):
            experts = ", or --enable-expert-parallel" * (matrix.copies > 1)
            raise InputError(
                f"--tensor-parallel-size {ranks} leaves {matrix.inputs} inputs of {matrix.name} on "
                f"a rank, which cuts its quantization groups of {chosen.tile_inputs}; use fewer "
                f"ranks with --pipeline-parallel-size{experts}"
            )
        return chosen.nbytes(matrix)
