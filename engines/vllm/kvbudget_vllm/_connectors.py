"""Connectors, which move the cache to peers or to the host, and limit how it is laid out."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import attrs

from kvbudget import GiB, InputError, UnsupportedError
from kvbudget.models import CompressedAttention, Config, Model
from kvbudget.planning import Request
from kvbudget_vllm._allowances import Allowance, Worker
from kvbudget_vllm._caching import is_recurrent
from kvbudget_vllm._quirks import has_layers
from kvbudget_vllm._settings import Settings

_FLAG = "--kv-transfer-config"
_ROLES = ("kv_producer", "kv_consumer", "kv_both")
_MOST_NESTED = 8


class Connector(NamedTuple):
    """``hybrid`` says whether it serves several cache groups, if that is known.

    One that ``registers`` the cache with a network card cannot have it extensible on ROCm, nor
    anywhere if it ``shares`` the cache with other processes by handles that need a special set-up.
    """

    hybrid: bool | None = True
    registers: bool = False
    shares: bool = False


_NIXL, _RDMA = Connector(registers=True, shares=True), Connector(registers=True)
_CONNECTORS = {
    "DecodeBenchConnector": Connector(),
    "ExampleConnector": Connector(hybrid=False),
    "HF3FSKVConnector": Connector(hybrid=False),
    "LMCacheConnectorV1": Connector(hybrid=False),
    # Its class comes from LMCache where that is installed.
    "LMCacheMPConnector": Connector(hybrid=None, shares=True),
    "MoRIIOConnector": _RDMA,
    "MooncakeConnector": _RDMA,
    "MooncakePullConnector": _RDMA,
    "MooncakeStoreConnector": _RDMA,
    "NixlConnector": _NIXL,
    "NixlPullConnector": _NIXL,
    "NixlPushConnector": _NIXL,
    "OffloadingConnector": Connector(),
    "SimpleCPUOffloadConnector": Connector(),
    "UMBPStoreConnector": _RDMA,
}
_UNKNOWN = Connector(hybrid=None)
_OTHERS = ("FlexKVConnectorV1", "PrefillBenchConnector")
_OWN_CACHES = ("HiSparseConnector", "ExampleHiddenStatesConnector")


def allowances(worker: Worker) -> Iterator[Allowance]:
    """A connector makes its buffers once the cache exists."""
    yield Allowance(worker.features.connection, "graphs", above_bytes=GiB)


def connect(
    request: Request, model: Model, settings: Settings, *, extensible: bool
) -> tuple[Settings, str]:
    """Give the settings as the connectors leave them, and a note on that."""
    configs = list(_members(Config(_fields(settings), name=_FLAG)))
    names = " and ".join(f"{each.text('kv_connector'):.60}" for each in configs)
    connectors = list(map(_connector, configs))
    extras = [each.section("kv_connector_extra_config") for each in configs]
    _check_allocator(request, settings, names)
    changes: dict[str, Any] = {}
    note = f"The buffers of {names} are not sized, so the range is wider."
    for config in configs:
        name = config.text("kv_connector")
        if name not in (*_CONNECTORS, *_OTHERS) and not config.get("kv_connector_module_path"):
            note += f" vLLM has no {name:.60}, so it starts only if a plugin brings that."
    if not all(each.hybrid for each in connectors):
        if settings.disable_hybrid_kv_cache_manager is not True and _has_several_groups(model):
            _check_one_group(model, settings, names, [each.hybrid for each in connectors])
            note += " It makes every layer keep the whole context."
        changes["disable_hybrid_kv_cache_manager"] = True
    pooled = any(extra.get("custom_mem_pool") for extra in extras)
    on_rocm = request.card.platform == "rocm" and any(each.registers for each in connectors)
    if (pooled or on_rocm) and settings.enable_extensible_kv_cache:
        raise InputError(f"--enable-extensible-kv-cache cannot be used with {names} here; drop it")
    shared = any(each.shares for each in connectors)
    if extensible and settings.enable_extensible_kv_cache is None and (pooled or on_rocm or shared):
        changes["enable_extensible_kv_cache"] = False
        note += " It turns the extensible cache off"
        note += "." if pooled or on_rocm else ", unless the host can share mapped memory."
    if any(extra.get("use_layerwise") for extra in extras):  # It runs Python between the layers.
        compilation = dict(settings.compilation_config or {})
        if "FULL" in str(compilation.get("cudagraph_mode", "FULL")).upper():
            changes["compilation_config"] = compilation | {"cudagraph_mode": "PIECEWISE"}
    return attrs.evolve(settings, **changes), note


def _fields(settings: Settings) -> dict[str, Any]:
    fields = dict(settings.kv_transfer_config or {})
    if settings.kv_offloading_size is not None:
        native = settings.kv_offloading_backend == "native"
        name = "OffloadingConnector" if native else "LMCacheMPConnector"
        fields |= {"kv_connector": name, "kv_role": "kv_both"}
    return fields


def _members(config: Config, depth: int = 0) -> Iterator[Config]:
    name, role = config.text("kv_connector"), config.text("kv_role")
    if not name:
        raise InputError(f"{_FLAG} names no 'kv_connector'; name one, or drop the flag")
    if role not in _ROLES and (role or not depth):
        raise config.invalid("kv_role", role, f"one of {', '.join(_ROLES)}")
    if name in _OWN_CACHES:
        raise UnsupportedError(f"{name} has caches of its own, which are not modelled")
    if name != "MultiConnector":
        yield config
        return
    members = config.section("kv_connector_extra_config").get("connectors")
    listed = isinstance(members, list) and all(isinstance(each, dict) for each in members)
    if not (members and listed) or depth > _MOST_NESTED:
        raise InputError(f"MultiConnector in {_FLAG} needs a list of 'connectors'; give one")
    for member in members:
        yield from _members(Config(member, name=_FLAG), depth + 1)


def _connector(config: Config) -> Connector:
    if config.get("kv_connector_module_path"):
        return _UNKNOWN
    found = _CONNECTORS.get(config.text("kv_connector"), _UNKNOWN)
    return Connector() if found is _NIXL and config.text("kv_buffer_device") == "cpu" else found


def _check_allocator(request: Request, settings: Settings, names: str) -> None:
    remaps = "expandable_segments:True" in request.environment.get("PYTORCH_CUDA_ALLOC_CONF", "")
    if remaps and not settings.enable_cumem_allocator:
        raise InputError(
            f"vLLM refuses {names} with expandable segments; take them out of "
            "PYTORCH_CUDA_ALLOC_CONF, or pass --enable-cumem-allocator"
        )


def _has_several_groups(model: Model) -> bool:
    local = has_layers(model, "sliding") or has_layers(model, "chunked")
    compressed = model.has(CompressedAttention)
    return is_recurrent(model) or compressed or (local and has_layers(model, "full"))


def _check_one_group(
    model: Model, settings: Settings, names: str, hybrid: list[bool | None]
) -> None:
    if False not in hybrid:
        raise UnsupportedError(
            f"this model's blocks depend on whether {names} serves several cache groups, "
            "which is not known"
        )
    if is_recurrent(model) or settings.disable_hybrid_kv_cache_manager is False:
        raise InputError(
            f"{names} does not serve the several cache groups of this model; use another connector"
        )
