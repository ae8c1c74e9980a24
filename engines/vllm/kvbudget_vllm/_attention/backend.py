"""What an attention backend is asked to serve, and how it says what it can."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple

from kvbudget.models import Attention, LatentAttention

HALF = ("bfloat16", "float16")
FP8 = ("fp8", "fp8_e4m3")
PER_TOKEN_HEAD = ("fp8_per_token_head", "int8_per_token_head")


class Layer(NamedTuple):
    """One sort of attention layer on one rank of a card.

    ``cache_dtype`` is None for a cache of the model's own dtype, and ``block_size`` unless the user
    chose one. With ``image_prefix`` an image's tokens all attend to one another, which
    ``has_images`` says of any of the model's layers. ``model_head_size`` is the widest layer's, and
    ``mixed_heads`` means that not all are that wide.
    """

    part: Attention | LatentAttention
    heads: int
    kv_heads: int
    capability: tuple[int, int]
    architecture: str | None
    dtype: str
    cache_dtype: str | None
    scales_per_head: bool
    block_size: int | None
    sinks: bool
    soft_cap: bool
    image_prefix: bool
    has_images: bool
    model_head_size: int
    mixed_heads: bool
    named_backend: str

    @property
    def major(self) -> int:
        return self.capability[0]

    @property
    def latent(self) -> bool:
        return isinstance(self.part, LatentAttention)

    @property
    def sparse(self) -> bool:
        return self.part.top_k > 0

    @property
    def head_size(self) -> int:
        return head_size(self.part)

    @property
    def value_size(self) -> int:
        return self.part.value_dim


def head_size(part: Attention | LatentAttention) -> int:
    return part.head_dim if isinstance(part, Attention) else part.latent_rank + part.rope_dim


class Blocks(NamedTuple):
    """The blocks that a kernel takes. The cache's may be any multiple of one of ``sizes``.

    An ``exact`` kernel takes only those, so that a larger block is split for it. A ``packed``
    one keeps a quantized latent in DeepSeek's own format.
    """

    sizes: tuple[int, ...] = (16,)
    exact: bool = False
    preferred: int | None = None
    packed: bool = False

    def take(self, block_size: int) -> bool:
        return any(block_size % size == 0 for size in self.sizes)


class Workspace(NamedTuple):
    """What a workspace's size may follow: the batch, and the size that FlashInfer is given."""

    tokens: int
    flashinfer_bytes: int


Limit = Callable[[Layer], str | None]
"""What a backend lacks for a layer, to follow its name in a sentence; None if nothing."""


class Backend(NamedTuple):
    """A row of the table. ``majors`` are compute capabilities, and ``caches`` quantized dtypes.

    It serves only layers that are as ``latent`` and ``sparse`` as it is. The three after
    ``head_sizes`` say for which layers it has a feature, and ``limits`` are any others. vLLM does
    not know of its ``faults``, so it chooses the backend and then fails. With ``own_layouts`` it
    takes only some of the orders in which a cache's dimensions can lie.
    """

    name: str
    latent: bool = False
    sparse: bool = False
    majors: Collection[int] = range(100)
    dtypes: Collection[str] = HALF
    caches: Collection[str] = ()
    head_sizes: Collection[int] = range(1 << 28)
    sinks: Callable[[Layer], bool] = lambda layer: False
    image_prefix: Callable[[Layer], bool] = lambda layer: False
    scales_per_head: Callable[[Layer], bool] = lambda layer: False
    limits: Sequence[Limit] = ()
    faults: Sequence[Limit] = ()
    blocks: Callable[[Layer], Blocks] = lambda layer: Blocks()
    own_layouts: Callable[[Layer], bool] = lambda layer: False
    workspace_bytes: Callable[[Layer, Workspace], int] = lambda layer, workspace: 0

    def objection(self, layer: Layer) -> str | None:
        if layer.latent != self.latent:
            return f"is {'only' if self.latent else 'not'} for latent attention"
        if layer.sparse != self.sparse:
            return f"is {'only' if self.sparse else 'not'} for sparse attention"
        if layer.major not in self.majors:
            return "does not run on this card"
        if layer.dtype not in self.dtypes:
            return f"does not take {layer.dtype}"
        if layer.cache_dtype and layer.cache_dtype not in self.caches:
            return f"does not read a cache of {layer.cache_dtype}"
        if layer.head_size not in self.head_sizes:
            return f"does not take heads of {layer.head_size}"
        if layer.sinks and not self.sinks(layer):
            return "has no attention sinks here"
        if layer.image_prefix and not self.image_prefix(layer):
            return "cannot attend both ways within an image here"
        if layer.scales_per_head and not self.scales_per_head(layer):
            return "has no cache scales for each head here"
        if layer.block_size and not (blocks := self.blocks(layer)).take(layer.block_size):
            return f"needs a block size that is a multiple of {min(blocks.sizes)}"
        return next(filter(None, (limit(layer) for limit in self.limits)), None)

    def fault(self, layer: Layer) -> str | None:
        return next(filter(None, (fault(layer) for fault in self.faults)), None)


def always(layer: Layer) -> bool:
    return True


ANY = Backend(
    "auto",
    dtypes=(*HALF, "float32"),
    caches=(*FP8, "fp8_e5m2", *PER_TOKEN_HEAD),
    sinks=always,
    image_prefix=always,
    scales_per_head=always,
)
"""A backend of which no limit is known."""


class Backends(NamedTuple):
    """A platform's table. ``order`` names the backends to try for a layer, the best first.

    ``order`` also says what a named backend means, since a model or a platform may overrule it.
    """

    rows: Mapping[str, Backend]
    order: Callable[[Layer], Sequence[str]]

    def with_rows(self, *rows: Backend) -> "Backends":
        return self._replace(rows={**self.rows, **{row.name: row for row in rows}})


def only_backend(backend: Backend, latent: Backend) -> Backends:
    """A platform that has one backend for each kind of layer, and ignores a named one."""
    return Backends({}, lambda layer: [(latent if layer.latent else backend).name]).with_rows(
        backend, latent
    )
