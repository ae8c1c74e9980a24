"""Which packages a release needs in order to start. Their versions are its own pins."""

import re
from collections.abc import Iterator, Mapping

from kvbudget import GiB, UnsupportedError
from kvbudget.planning.emulated import Installer

# Earlier releases pin a torch that lacks what the emulation is built on.
_OLDEST_VLLM, _OLDEST_ASCEND = (0, 17), (0, 20)
# These decode media, read weights, export traces, run clusters, or hold compiled kernels.
_UNUSED = re.compile(
    r"torchaudio|torchcodec|pynvvideocodec|fastsafetensors|instanttensor|opentelemetry-.*|ray"
    r"|flashinfer-(cubin|jit-cache)"
)
_FOR_CUDA_ONLY = re.compile(
    r"torch.*|nvidia-.*|flashinfer.*|tilelang|quack.*|tokenspeed.*|humming.*|nvtx|nccl.*|cuda-.*"
    r"|numba|xformers|opencv.*"
)
# These build the extension, or serve a cluster. Some are not on the usual index.
_UNUSED_ON_ASCEND = re.compile(
    r"cmake|pip|pybind11|setuptools-scm|wheel|pandas-stubs|quart|arctic-inference|mindie.*"
    r"|mem(fabric|cache).*|fastokens|torchaudio|googleapis.*"
)


def vllm_bytes(release: str) -> int:
    _check_age("vLLM", release, _OLDEST_VLLM)
    return 9 * GiB


def ascend_bytes(release: str) -> int:
    """It is 3 GiB where the index has a CPU build of torch."""
    _check_age("vllm-ascend", release, _OLDEST_ASCEND)
    return 8 * GiB


def install_vllm(installer: Installer, release: str) -> None:
    installer.install(f"vllm=={release}", alone=True)
    wanted = _without(installer.requirements_of("vllm"), _UNUSED)
    vision = wanted.pop("torchvision", [])
    # Three equals signs refuse a local version, such as a CPU build.
    installer.install(*(re.sub(r"^torch==", "torch===", line) for line in _lines(wanted)))
    # It only prepares images, so an earlier patch serves where an index or a constraint needs one.
    for line in vision:
        installer.install(re.sub(r"==(\d+\.\d+)(\.\d+)", r">=\1,<=\1\2", line), alone=True)


def install_ascend(installer: Installer, release: str) -> None:
    """vllm-ascend takes its version from the vLLM that it runs on, and overrides some pins."""
    installer.install(f"vllm-ascend=={release}", alone=True)
    installer.install(f"vllm=={re.split(r'rc|[.]post', release)[0]}", alone=True)
    own = {
        name: [_as_published(line) for line in lines]
        for name, lines in _without(
            installer.requirements_of("vllm-ascend"), _UNUSED_ON_ASCEND
        ).items()
    }
    # The first is only read. The others would ask for a build of torch that the index may lack.
    alone = [*own.pop("torch-npu", ()), *own.pop("torchvision", ())]
    own["triton-ascend"] = ["triton"]
    base = _without(_without(installer.requirements_of("vllm"), _UNUSED), _FOR_CUDA_ONLY)
    extras = [found[0] for line in _lines(base) if (found := re.match(r"[\w.-]+\[.*?\]", line))]
    installer.install(*_lines(base | own), *extras)
    installer.install(*alone, alone=True)


def _check_age(title: str, release: str, oldest: tuple[int, int]) -> None:
    if tuple(map(int, re.findall(r"\d+", release)[:2])) < oldest:
        raise UnsupportedError(
            f"{title} {release} needs a torch that is too old to emulate; a dry run takes "
            f"{oldest[0]}.{oldest[1]} or later"
        )


def _without(requirements: Mapping[str, list[str]], names: re.Pattern[str]) -> dict[str, list[str]]:
    return {name: lines for name, lines in requirements.items() if not names.fullmatch(name)}


def _lines(requirements: Mapping[str, list[str]]) -> Iterator[str]:
    return (line for lines in requirements.values() for line in lines)


def _as_published(line: str) -> str:
    """A pin on the vendor's own build, such as 2.13.0.post1+dev20261216, becomes the release."""
    return re.sub(r"===?(\d[\d.]*\d)(\.post\d+)?(\+\w+|\.dev\d+)", r"==\1", line)
