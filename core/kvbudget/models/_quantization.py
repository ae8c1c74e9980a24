"""Weight formats, and which modules of a checkpoint have which."""

from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

import attrs

from kvbudget._errors import UnsupportedError
from kvbudget._units import ceil_div
from kvbudget.models._config import Config
from kvbudget.models._modules import Modules
from kvbudget.models._parts import Matrix

_WHOLE_ROW = 1 << 40


class Format(NamedTuple):
    """``bits`` a weight, and ``scale_bits`` of scale and zero point for each tile of weights."""

    bits: int
    scale_bits: int = 32
    tile_inputs: int = _WHOLE_ROW
    tile_outputs: int = 1

    @property
    def grouped(self) -> bool:
        """Whether a row of weights has several scales."""
        return self.tile_inputs != _WHOLE_ROW

    def nbytes(self, matrix: Matrix) -> int:
        return sum(self.tensors(matrix))

    def tensors(self, matrix: Matrix) -> tuple[int, int]:
        """The bytes of the weights, and of their scales."""
        tiles = ceil_div(matrix.outputs, self.tile_outputs)
        tiles *= ceil_div(matrix.inputs, self.tile_inputs)
        weights = ceil_div(matrix.outputs * matrix.inputs * self.bits, 8)
        return matrix.copies * weights, matrix.copies * ceil_div(tiles * self.scale_bits, 8)


_EIGHT_BIT = Format(8)
_NVFP4 = Format(4, scale_bits=8, tile_inputs=16)
_MXFP4 = Format(4, scale_bits=8, tile_inputs=32)
# The names that ModelOpt and Ascend's ModelSlim give to formats. None is the model's own dtype.
_ALGORITHMS = {
    "FLOAT": None,
    "FP8": _EIGHT_BIT,
    "FP8_PER_CHANNEL_PER_TOKEN": _EIGHT_BIT,
    "FP8_PB_WO": Format(8, tile_inputs=128, tile_outputs=128),
    "MXFP4": _MXFP4,
    "MXFP8": Format(8, scale_bits=8, tile_inputs=32),
    "NVFP4": _NVFP4,
    "W4A16_NVFP4": _NVFP4,
    "W8A8": _EIGHT_BIT,
    "W8A8_DYNAMIC": _EIGHT_BIT,
    "W8A16": _EIGHT_BIT,
}


@attrs.frozen(kw_only=True, eq=False, repr=False, slots=False)
class Quantization:
    """The first of ``rules`` that holds a module gives its format; the rest have ``default``.

    ``unknown`` names a format whose size cannot be counted from the config. ``anonymous`` means
    that the config names neither its method nor its producer. ``method`` is the config's own name
    for it, where ``name`` is that of a like format.
    """

    name: str
    method: str = attrs.Factory(lambda quantization: quantization.name, takes_self=True)
    symmetric: bool = True
    default: Format | None = None
    rules: tuple[tuple[Modules, Format | None], ...] = ()
    fp8_cache: bool = False
    cache_scales_per_head: bool = False
    anonymous: bool = False
    unknown: str | None = None
    _found: dict[tuple[int | None, str], Format | None] = attrs.field(init=False, factory=dict)

    def format_of(self, layer: int | None, name: str) -> Format | None:
        if (layer, name) not in self._found:
            self._found[layer, name] = self._match(layer, name)
        return self._found[layer, name]

    def _match(self, layer: int | None, name: str) -> Format | None:
        for modules, chosen in self.rules:
            if modules.holds(layer, name):
                return chosen
        return None if layer is None else self.default  # An output head is quantized by name only.


def quantization_in(config: Config) -> Quantization | None:
    """Read the quantization that a whole ``config.json`` names."""
    own = config.section("quantization_config")
    if config.text("model_type") == "deepseek_v4" and own.text("quant_method").endswith("fp8"):
        return _with_fp4_experts(config, own)
    return (
        read_quantization(own)
        or read_quantization(config.section("compression_config"))
        or read_quantization(config.section("text_config").section("quantization_config"))
    )


def _with_fp4_experts(config: Config, own: Config) -> Quantization:
    """DeepSeek V4 calls itself FP8, and says elsewhere what its routed experts are."""
    dtype = config.text("expert_dtype")
    if dtype not in ("fp4", "fp8", ""):
        raise config.invalid("expert_dtype", dtype, "fp4 or fp8")
    tiled = _tiled(own, "weight_block_size", bits=8) or _EIGHT_BIT
    fp4 = _NVFP4 if own.text("moe_quant_algo").upper() == "NVFP4" else _MXFP4
    experts = Modules(["experts"]), fp4 if dtype == "fp4" else tiled
    skipped = Modules(own.items("modules_to_not_convert") + own.items("ignored_layers")), None
    # Checkpoints of both kinds have been published without the field.
    unknown = None if dtype else "DeepSeek V4's (no 'expert_dtype')"
    return Quantization(
        name="fp8",
        method="deepseek-v4-fp8",
        default=tiled,
        rules=(skipped, experts),
        unknown=unknown,
    )


def read_quantization(config: Config) -> Quantization | None:
    """Read a ``quantization_config``, or the ``hf_quant_config.json`` that stands in for one."""
    if not config.fields:
        return None
    method = config.text("quant_method").lower().replace("_", "-")
    if method.startswith("modelopt") or config.get("quant_algo") or config.get("quantization"):
        nested = config.section("quantization")
        signed = nested.fields and config.section("producer").text("name") == "modelopt"
        found = _modelopt(nested if nested.fields else config)
        return attrs.evolve(found, anonymous=not (method or signed))
    skipped = (
        Modules(config.items("modules_to_not_convert") + config.items("ignored_layers")),
        None,
    )
    match method:
        case "fp8" | "fbgemm-fp8":
            default = _tiled(config, "weight_block_size", bits=8) or _EIGHT_BIT
            return Quantization(name="fp8", method=method, default=default, rules=(skipped,))
        case "awq" | "gptq" | "auto-round":
            bits = config.size("bits", config.size("w_bit", 4))
            group = config.size("group_size", config.size("q_group_size", 128, least=-1), least=-1)
            default = Format(bits, 16 + bits, group if group > 0 else _WHOLE_ROW)
            # GPTQModel marks the modules that it left alone with "-:" before a pattern.
            dynamic = config.section("dynamic").fields
            left = [f"re:{key[2:]}" for key in dynamic if key[:2] == "-:"]
            mixed = len(left) < len(dynamic) or config.get("extra_config")
            head = (Modules(["lm_head"] * config.flag("lm_head")), default)
            rules = (skipped, (Modules(left), None), head)
            unknown = f"mixed-precision {method}" if mixed else None
            symmetric = config.get("sym") is not False
            return Quantization(
                name=method, default=default, rules=rules, symmetric=symmetric, unknown=unknown
            )
        case "mxfp4" | "gpt-oss-mxfp4":
            experts = (Modules(["experts"]), _MXFP4)
            return Quantization(name="mxfp4", rules=(skipped, experts))
        case "compressed-tensors":
            return _compressed_tensors(config)
    return Quantization(name=method, unknown=method or "unnamed")


def read_module_formats(description: Mapping[str, object]) -> Quantization:
    """Read Ascend's ``quant_model_description.json``, which gives each tensor's format."""
    weights = {key: value for key, value in description.items() if key.endswith(".weight")}
    return _by_module("ascend", {key[:-7]: str(value) for key, value in weights.items()})


def _by_module(name: str, algorithms: Mapping[str, str]) -> Quantization:
    modules = defaultdict(list)
    for module, algorithm in algorithms.items():
        modules[algorithm.upper()].append(module)
    return Quantization(
        name=name,
        rules=tuple((Modules(names), _ALGORITHMS.get(each)) for each, names in modules.items()),
        unknown=next((each for each in modules if each not in _ALGORITHMS), None),
    )


def _tiled(config: Config, key: str, *, bits: int) -> Format | None:
    tile = [config.checked_size(key, side) for side in config.items(key)]
    return Format(bits, tile_inputs=tile[-1], tile_outputs=tile[0]) if tile else None


def _has_fp8_cache(config: Config) -> bool:
    scheme = config.get("kv_cache_scheme") or config.get("kv_cache_quant_algo")
    if isinstance(scheme, dict):
        scheme = f"{scheme.get('type')}{scheme.get('num_bits')}"
    if scheme and str(scheme).lower() not in ("fp8", "float8", "none"):
        raise UnsupportedError(f"the checkpoint's {scheme} KV cache is not modelled")
    return bool(scheme) and str(scheme).lower() != "none"


def _modelopt(config: Config) -> Quantization:
    algorithm = config.text("quant_algo").upper()
    if algorithm == "MIXED_PRECISION":
        listed = config.section("quantized_layers")
        formats = {key: listed.section(key).text("quant_algo") for key in listed.fields}
        found = _by_module("modelopt", formats)
    else:
        found = Quantization(
            name=f"modelopt {algorithm}",
            default=_ALGORITHMS.get(algorithm),
            unknown=None if algorithm in _ALGORITHMS else f"modelopt {algorithm}",
        )
    skipped = Modules(config.items("exclude_modules") + config.items("ignore"))
    rules = ((skipped, None), *found.rules)
    return attrs.evolve(found, rules=rules, fp8_cache=_has_fp8_cache(config))


def _compressed_tensors(config: Config) -> Quantization:
    default = None
    rules: list[tuple[Modules, Format | None]] = [(Modules(config.items("ignore")), None)]
    groups = config.section("config_groups")
    for group in map(groups.section, groups.fields):
        weights = group.section("weights")
        if not weights.fields:
            continue
        bits = weights.size("num_bits")
        chosen = _tiled(weights, "block_structure", bits=bits) or Format(bits)
        if (size := weights.size("group_size", -1, least=-1)) > 0:
            zero_bits = bits * (weights.get("symmetric") is False)
            chosen = Format(bits, 8 if weights.text("type") == "float" else 16 + zero_bits, size)
        if "Linear" in group.items("targets"):
            default = chosen
        rules.append((Modules(group.items("targets")), chosen))
    sparse = config.section("sparsity_config").text("format") not in ("", "dense")
    return Quantization(
        name="compressed-tensors",
        default=default,
        rules=tuple(rules),
        fp8_cache=_has_fp8_cache(config),
        cache_scales_per_head=config.section("kv_cache_scheme").text("strategy") == "attn_head",
        unknown="sparse compressed-tensors" if sparse else None,
    )
