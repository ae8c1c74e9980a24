"""From the flags to vLLM's own config, less all that would load weights or reach outside."""

import argparse
import importlib
import re
from pathlib import Path
from typing import Any, NoReturn

from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.usage.usage_lib import UsageContext
from vllm.utils.argparse_utils import FlexibleArgumentParser

from kvbudget import GiB, InputError
from kvbudget.planning import Assumption
from kvbudget.planning.emulated import Failure, Host, Job, Remark
from kvbudget_vllm._dry_run.failures import FailureError
from kvbudget_vllm._dry_run.topology import place_ranks
from kvbudget_vllm._flags import command_line
from kvbudget_vllm._former_flags import modernized
from kvbudget_vllm._releases import ASCEND_RELEASES, RELEASES, v0_36

_TOKENIZER_FILES = "tokenizer.json", "vocab.*", "*.model", "*.model.v*", "tekken.json", "*.tiktoken"
_PROCESSOR_FILES = "*processor_config.json", "tekken.json"
_QUANTIZATION_FILES = "hf_quant_config.json", "quant_model_description.json"
# Whatever their values, the rank that is started here is the first of the first node.
_REPLACED: dict[str, Any] = {
    "load_format": "dummy",
    "model_loader_extra_config": {},
    "model_weights": "",
    "download_dir": None,
    "node_rank": 0,
    "kv_events_config": None,
    "otlp_traces_endpoint": None,
    "collect_detailed_traces": None,
    "reasoning_parser_plugin": None,
    "model_share_config": None,
    "numa_bind": False,
    "numa_bind_nodes": None,
    "numa_bind_cpus": None,
    "device_ids": None,
    "hf_token": None,
}
_MALFORMED = re.compile(r"invalid \w+ value|: expected .* argument|ambiguous")
_ONE_PROCESS_PER_RANK = "ray", "external_launcher"


class _Parser(FlexibleArgumentParser):  # type: ignore[misc]
    def error(self, message: str) -> NoReturn:
        """A flag or a value of another release is one that this release refuses."""
        unknown = re.findall(r" (-[\w-]+)", message) if message.startswith("unrecognized") else []
        if _MALFORMED.search(message) or not all(map(_is_of_some_release, unknown)):
            raise InputError(f"vLLM does not take these flags: {message}")
        raise FailureError(
            Failure("refusal", " ".join(message.split()).partition(" For further")[0])
        )


def _is_of_some_release(typed: str) -> bool:
    name = typed.replace("_", "-")
    forms = {name, name.replace("--no-", "--")}
    tables = [command_line(each.flags, each.name) for each in (*RELEASES, *ASCEND_RELEASES)]
    _, gone = modernized([name, "1"], v0_36.RELEASE.flags)
    return bool(gone) or any(
        form in each.names() or f"{form} " in each.reasons for each in tables for form in forms
    )


def read_flags(job: Job) -> Any:
    """The server's own flags are read only if there are any, as importing it takes seconds."""
    if any(word.replace("_", "-").startswith("--kv-tokens") for word in job.args):
        raise InputError("--kv-tokens is for `kvbudget plan` alone; give --kv-cache-memory-bytes")
    words = ["--model", job.model, *job.args]
    parser = AsyncEngineArgs.add_cli_args(_Parser())
    parser.error = _give_up
    try:
        flags = parser.parse_args(words)
    except argparse.ArgumentError:
        serve = importlib.import_module("vllm.entrypoints.cli.serve")
        flags = serve.make_arg_parser(_Parser()).parse_args(words)
        if flags.model_tag is not None:
            raise InputError(
                f"{flags.model_tag!r:.60} belongs to no flag; give one model"
            ) from None
    return flags


def _give_up(message: str) -> NoReturn:
    raise argparse.ArgumentError(None, message)


def make_config(host: Host, job: Job, flags: Any, warnings: list[str]) -> tuple[Any, int]:
    """Give the config, and the number of cards that the deployment takes."""

    def fetch(name: str, revision: str | None) -> str:
        folder = host.fetch_model(name, revision)
        warnings.extend(folder.warnings)
        return folder.path

    settings = vars(flags)
    settings.update({name: value for name, value in _REPLACED.items() if name in settings})
    flags.trust_remote_code = job.run_model_code
    if flags.distributed_executor_backend in _ONE_PROCESS_PER_RANK:
        flags.distributed_executor_backend = "mp"
    if settings.get("data_parallel_backend") == "ray":
        flags.data_parallel_backend = "mp"
    if host.card.platform == "ascend":  # It would re-pin CPUs and stop irqbalance.
        flags.additional_config = {**(flags.additional_config or {}), "enable_cpu_binding": False}
    flags.model = fetch(job.model, flags.revision)
    if flags.hf_config_path:
        flags.hf_config_path = fetch(flags.hf_config_path, flags.revision)
    if flags.tokenizer:
        flags.tokenizer = fetch(flags.tokenizer, flags.tokenizer_revision)
    if flags.generation_config not in ("auto", "vllm"):
        flags.generation_config = "vllm"
    for holder, key in (flags.speculative_config or {}, "model"), (settings, "spec_model"):
        if (draft := holder.get(key)) and _names_a_model(draft):
            holder[key] = fetch(draft, holder.get("revision") if key == "model" else None)
    if not _has_any(flags.tokenizer or flags.model, _TOKENIZER_FILES):
        flags.skip_tokenizer_init, flags.tokenizer_mode = True, "auto"
        settings.update(reasoning_parser="", reasoning_config=None)
    if flags.skip_tokenizer_init or not _has_any(flags.model, _PROCESSOR_FILES):
        _leave_towers_idle(host)
    context = UsageContext.LLM_CLASS if job.offline else UsageContext.OPENAI_API_SERVER
    config = AsyncEngineArgs.from_cli_args(flags).create_engine_config(context)
    if config.model_config.quantization is None and _has_any(flags.model, _QUANTIZATION_FILES):
        warnings.append(
            "vLLM takes this model for unquantized, though a file beside its config describes a "
            "quantization; check that the files are complete, or give --quantization."
        )
    cards = config.parallel_config.world_size * config.parallel_config.data_parallel_size
    place_ranks(host, config)
    _as_first_rank(config)
    config.parallel_config.disable_custom_all_reduce = True
    config.kernel_config.enable_flashinfer_autotune = False  # It only times kernels.
    _leave_out_connectors(host, config)
    _look_for_deep_gemm(host, config)
    return config, cards


def _names_a_model(draft: str) -> bool:
    """In its place there may be a method, such as ``ngram``."""
    return draft not in ("ngram", "[ngram]", "ngram_gpu", "suffix", "mtp")


def _has_any(folder: str, patterns: tuple[str, ...]) -> bool:
    return any(any(Path(folder).glob(pattern)) for pattern in patterns)


def _leave_towers_idle(host: Host) -> None:
    """Only a model's processor knows its largest image. Without one, towers load and never run."""
    from vllm.config import ModelConfig
    from vllm.multimodal.registry import MultiModalRegistry

    def takes_media(model: Any) -> bool:
        media = model.multimodal_config
        limits = [media.get_limit_per_prompt(each) for each in ("image", "video")] if media else []
        if any(limits) and not media.skip_mm_profiling:
            text = (
                "The model's tokenizer or processor files are missing, so its towers were loaded "
                "but not run; add those files, or give its Hub id."
            )
            host.assume(Assumption(text=text, above_bytes=6 * GiB))
        return False

    MultiModalRegistry.supports_multimodal_inputs = lambda _, model: takes_media(model)
    ModelConfig._supports_multimodal_inputs = takes_media


def _as_first_rank(config: Any) -> None:
    """What vLLM's launcher does for each engine. A dense model's replicas are independent."""
    parallel = config.parallel_config
    if parallel.data_parallel_size > 1:
        parallel.data_parallel_rank = parallel.data_parallel_rank_local = 0
        parallel.data_parallel_index = 0
        if not config.model_config.is_moe:
            parallel.nnodes = parallel.nnodes_within_dp
            parallel.data_parallel_size = parallel.data_parallel_size_local = 1


def _look_for_deep_gemm(host: Host, config: Any) -> None:
    """Early wheels leave it to vLLM's image, and vLLM says nothing of doing without."""
    from vllm.utils.import_utils import has_deep_gemm

    major, _ = host.card.compute_capability or (0, 0)
    has_block_scales = getattr(config.quant_config, "weight_block_size", None)
    if has_block_scales and major in (9, 10) and not has_deep_gemm():
        host.simulation.remark(Remark("library", "DeepGEMM (it is not installed)"))


def _leave_out_connectors(host: Host, config: Any) -> None:
    """A connector's config still shapes the cache, but the connector would dial its peers."""
    for name in "ec_transfer_config", "weight_transfer_config":
        if getattr(config, name, None) is not None:
            setattr(config, name, None)
            text = f"--{name.replace('_', '-')} was left out, with any buffers of its own."
            host.assume(Assumption(text=text, figure="non_torch", above_bytes=GiB))
    if (transfer := config.kv_transfer_config) is not None:
        from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory

        KVConnectorFactory.create_connector = classmethod(lambda *_, **__: None)
        text = f"{transfer.kv_connector} was not started, so its own buffers are not counted."
        host.assume(Assumption(text=text, figure="graphs", above_bytes=GiB))
