"""vLLM's own start-up on fake cards. Nothing here asks which release it is running."""

from collections.abc import Mapping

from kvbudget import UnsupportedError
from kvbudget.cards import Card
from kvbudget.planning import Verdict
from kvbudget.planning.emulated import Host, Installer, Job
from kvbudget_vllm._dry_run import installing

_VARIABLES = {
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_USE_MODELSCOPE": "0",
    # Its log is where it says how many tokens the cache holds.
    "VLLM_CONFIGURE_LOGGING": "1",
    "VLLM_LOGGING_CONFIG_PATH": "",
    "VLLM_LOGGING_COLOR": "0",
    "TORCHDYNAMO_DISABLE": "1",
    "TOKENIZERS_PARALLELISM": "false",
    "FLASHINFER_NO_DOWNLOAD": "1",
    "FLASHINFER_DISABLE_VERSION_CHECK": "1",
    # These paths share a card's memory between processes, so NCCL's stands for them.
    "VLLM_ALLREDUCE_USE_SYMM_MEM": "0",
    "VLLM_PP_TRANSPORT": "nccl",
    # This warm-up only compiles kernels.
    "VLLM_DEEP_GEMM_WARMUP": "skip",
}


class VllmRunner:
    distribution = "vllm"
    platform = "cuda"

    def check_card(self, card: Card) -> None:
        if card.platform != self.platform:
            name = "ROCm" if card.platform == "rocm" else card.platform
            raise UnsupportedError(
                f"there is no dry run on {name}, the platform of {card.name}, as nothing stands in "
                "for its kernels; use `kvbudget plan`"
            )

    def disk_bytes(self, release: str) -> int:
        return installing.vllm_bytes(release)

    def install(self, installer: Installer, release: str) -> None:
        installing.install_vllm(installer, release)

    def variables(self, given: Mapping[str, str]) -> Mapping[str, str]:
        detailed = given.get("VLLM_LOGGING_LEVEL", "").upper() == "DEBUG"
        return _VARIABLES | {"VLLM_LOGGING_LEVEL": "DEBUG" if detailed else "INFO"}

    def load(self, host: Host, *, for_many: bool) -> None:
        from kvbudget_vllm._dry_run import loading

        loading.load_vllm(host, for_many=for_many)

    def start(self, host: Host, job: Job) -> Verdict:
        from kvbudget_vllm._dry_run.starting import start

        return start(host, job)


class AscendRunner(VllmRunner):
    distribution = "vllm-ascend"
    platform = "ascend"

    def disk_bytes(self, release: str) -> int:
        return installing.ascend_bytes(release)

    def install(self, installer: Installer, release: str) -> None:
        installing.install_ascend(installer, release)

    def load(self, host: Host, *, for_many: bool) -> None:
        from kvbudget_vllm._dry_run import ascend, loading

        ascend.prepare(host)
        loading.load_vllm(host, for_many=for_many)


VLLM, ASCEND = VllmRunner(), AscendRunner()
