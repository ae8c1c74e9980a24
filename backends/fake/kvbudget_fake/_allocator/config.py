"""The allocator's settings, and torch's text for them, as in ``PYTORCH_ALLOC_CONF``."""

import re
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, Self

import attrs

from kvbudget import GiB, KiB, MiB
from kvbudget_fake._driver.settings import Settings

UNLIMITED = 1 << 63
_LARGE_SEGMENT = 20 * MiB
_INTERVALS = 16  # Requests are rounded by their size's power of two, from 1 MiB to 64 GiB.

# The first variable that is set counts. torch_npu refuses to have both of its own.
_VARIABLES = {
    "cuda": ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_HIP_ALLOC_CONF", "PYTORCH_ALLOC_CONF"),
    "ascend": ("PYTORCH_NPU_ALLOC_CONF", "PYTORCH_ALLOC_CONF"),
}
_UNCACHED = {"cuda": "PYTORCH_NO_CUDA_MEMORY_CACHING", "ascend": "PYTORCH_NO_NPU_MEMORY_CACHING"}
# Besides those of pinned host memory, these change nothing on a card that queues no work.
_HARMLESS = {
    "cuda": {
        "release_lock_on_cudamalloc",
        "release_lock_on_hipmalloc",
        "graph_capture_record_stream_reuse",
    },
    "ascend": {
        "release_lock_on_npumalloc",
        "multi_stream_lazy_reclaim",
        "pin_memory_expandable_segments",
    },
}


@attrs.frozen(kw_only=True)
class Config:
    """``alignment`` and ``large_page`` apply to large blocks in expandable segments.

    ``fraction`` is the share of the card that may be reserved. The text's own ``stated_fraction``
    becomes that only at start-up, but with ``rejects_early`` it is a limit at any time.
    """

    vendor: str = "cuda"
    padding: int = 0
    alignment: int = 1
    oldest_first: bool = False
    expandable: bool = False
    large_segment: int = _LARGE_SEGMENT
    large_page: int | None = None
    huge_pages: bool = False
    max_split_size: int = UNLIMITED
    max_non_split_rounding: int = _LARGE_SEGMENT
    divisions: tuple[int, ...] = attrs.field(default=(), converter=tuple[int, ...])
    collection_threshold: float = 0.0
    fraction: float = 1.0
    stated_fraction: float = 1.0
    rejects_early: bool = False
    backend: str = "native"
    caches: bool = True
    text: str = ""

    @classmethod
    def of(cls, settings: Settings) -> Self:
        """A card's own options stand for a text that was in the environment."""
        ascend, limit = settings.allocator == "ascend", settings.max_split_size_bytes
        options = ["expandable_segments:True"] if settings.expandable_segments else []
        options += [f"max_split_size_mb:{limit // MiB}"] if limit else []
        return cls(
            vendor=settings.allocator,
            padding=32 if ascend else 0,
            alignment=16 * KiB if ascend else 1,
            oldest_first=settings.tie_break == "age" if settings.tie_break else not ascend,
            expandable=settings.expandable_segments,
            max_split_size=limit or UNLIMITED,
            text=",".join(options),
        )

    @property
    def page(self) -> int:
        """What an expandable segment of large blocks maps at a time."""
        if self.huge_pages:
            return GiB
        is_default = self.large_segment == _LARGE_SEGMENT
        return self.large_page if self.large_page and is_default else self.large_segment

    @property
    def granule(self) -> int:
        """What the memory for a large request is a multiple of."""
        return self.page if self.expandable or self.huge_pages else 2 * MiB

    @property
    def collects_garbage(self) -> bool:
        return self.collection_threshold > 0 and self.fraction < 1

    def at_start_up(self, environment: Mapping[str, str]) -> Self:
        """Add the environment's settings. Raises ValueError for any that torch refuses."""
        texts = [environment[name] for name in _VARIABLES[self.vendor] if name in environment]
        if self.vendor == "ascend" and len(texts) > 1:
            raise ValueError(f"set only one of {' and '.join(_VARIABLES[self.vendor])}")
        config = self
        if texts:
            config = self._with(",".join(filter(None, [self.text, texts[0]])))
            config = attrs.evolve(config, fraction=config.stated_fraction)
        return attrs.evolve(config, caches=environment.get(_UNCACHED[self.vendor]) != "1")

    def changed(self, text: str) -> Self:
        """Apply a text at run time. Raises ValueError for one that torch refuses."""
        config = self._with(text)
        if config.backend != self.backend:
            raise ValueError("the allocator's backend cannot change once it has started")
        return config

    def _with(self, text: str) -> Self:
        options = _options(text)
        large = self.large_segment
        if "large_segment_size_mb" in options:
            large = _mebibytes(options, "large_segment_size_mb", least=11)
        # torch puts these back to their defaults with each text, and keeps the rest.
        fields: dict[str, Any] = {
            "text": text,
            "large_segment": large,
            "max_non_split_rounding": large,
            "max_split_size": UNLIMITED,
            "divisions": (),
            "collection_threshold": 0.0,
        }
        for name in options.keys() - {"large_segment_size_mb"} - _HARMLESS[self.vendor]:
            if name in _AT_LEAST_A_SEGMENT:
                fields[_AT_LEAST_A_SEGMENT[name]] = _mebibytes(options, name, least=large // MiB)
            elif known := _READERS.get(name) or _OWN_READERS[self.vendor].get(name):
                fields[known[0]] = known[1](options, name)
            elif not name.startswith("pinned_"):
                raise ValueError(f"Unrecognized key '{name}' in Accelerator allocator config.")
        config = attrs.evolve(self, **fields)
        limited = config.max_split_size != UNLIMITED or config.collection_threshold
        if self.vendor == "ascend" and config.expandable and limited:
            raise ValueError(
                "torch_npu does not take max_split_size_mb or garbage_collection_threshold "
                "together with expandable_segments"
            )
        return config


Options = Mapping[str, str]


def _options(text: str) -> dict[str, str]:
    entries = re.findall(r"(?:\[[^\]]*\]|[^,])+", "".join(text.split()))
    return {name: value for name, _, value in (entry.partition(":") for entry in entries)}


def _number(options: Options, name: str, pattern: str = r"\d+") -> str:
    """C++ reads a number from the beginning of a value, and passes over the rest."""
    if found := re.match(pattern, options[name]):
        return found[0]
    raise ValueError(f"the allocator option {name} needs a number, not {options[name]!r}")


def _mebibytes(options: Options, name: str, least: int, most: int = UNLIMITED) -> int:
    if not least <= (value := int(_number(options, name))) <= most:
        bound = f"at least {least}" if value < least else f"at most {most}"
        raise ValueError(f"the allocator option {name} must be {bound}, not {value}")
    return min(value * MiB, UNLIMITED)


def _share(options: Options, name: str) -> float:
    value = float(_number(options, name, r"(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?"))
    if value > 1 or (name == "garbage_collection_threshold" and value in (0, 1)):
        raise ValueError(f"the allocator option {name} must lie between 0 and 1, not {value:g}")
    return value


def _choice(choices: Mapping[str, Any]) -> Callable[[Options, str], Any]:
    def read(options: Options, name: str) -> Any:
        if options[name] not in choices:
            raise ValueError(
                f"the allocator option {name} takes {' or '.join(choices)}, not {options[name]!r}"
            )
        return choices[options[name]]

    return read


def _power_of_two(text: str, *, or_zero: bool = False) -> int:
    if not text.isdecimal() or not (int(text).bit_count() == 1 or (or_zero and not int(text))):
        raise ValueError(f"roundup_power2_divisions takes powers of two, not {text!r}")
    return int(text)


def _divisions(options: Options, name: str) -> list[int]:
    """Read one number, or a list such as ``[256:1,512:2,>:4]`` by size in MiB."""
    if not options[name].startswith("["):
        return [_power_of_two(options[name])] * _INTERVALS
    divisions, last = [0] * _INTERVALS, None
    for bound, text in _options(options[name].strip("[]")).items():
        value = _power_of_two(text, or_zero=True)
        if bound == ">":
            start, stop = (last or 0) + 1, _INTERVALS
        else:
            index = min(_power_of_two(bound).bit_length() - 1, _INTERVALS - 1)
            start, stop, last = 0 if last is None else index, index + 1, index
        divisions[start:stop] = [value] * (stop - start)
    return divisions


def _alignment(options: Options, name: str) -> int:
    return _mebibytes(options, name, least=0, most=16) // KiB or 1


_switch = _choice({"True": True, "False": False})
_AT_LEAST_A_SEGMENT = {
    "max_split_size_mb": "max_split_size",
    "max_non_split_rounding_mb": "max_non_split_rounding",
}
_Readers = dict[str, tuple[str, Callable[[Options, str], Any]]]
_READERS: _Readers = {
    "expandable_segments": ("expandable", _switch),
    "garbage_collection_threshold": ("collection_threshold", _share),
    "per_process_memory_fraction": ("stated_fraction", _share),
    "roundup_power2_divisions": ("divisions", _divisions),
}
_OWN_READERS: dict[str, _Readers] = {
    "cuda": {
        "backend": ("backend", _choice({name: name for name in ("native", "cudaMallocAsync")})),
        "throw_on_cudamalloc_oom": ("rejects_early", _switch),
    },
    "ascend": {
        "base_addr_aligned_kb": ("alignment", _alignment),
        "page_size": ("huge_pages", _choice({"1g": True})),
        "segment_size_mb": ("large_page", partial(_mebibytes, least=20, most=512)),
        "throw_on_npumalloc_oom": ("rejects_early", _switch),
    },
}
