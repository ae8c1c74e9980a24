"""Every flag and variable of every release is modelled, harmless or refused."""

import argparse
import json
import subprocess
import sys

import pytest

from kvbudget import GiB, InputError, MiB, UnsupportedError
from kvbudget.planning import plan
from kvbudget_vllm import VllmEngine, _flags, _variables
from kvbudget_vllm._options import Options
from kvbudget_vllm._releases import ASCEND_RELEASES, RELEASES
from tests.planning.models import HERE, QWEN3_8B

every_release = pytest.mark.parametrize(
    "release", RELEASES + ASCEND_RELEASES, ids=lambda release: release.name
)
OF_THE_COMMAND = {"--help", "--model"}
# Other libraries read these.
NOT_VLLMS = {"PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"}
NOT_VLLMS |= {"ASCEND_LAUNCH_BLOCKING", "HCCL_BUFFSIZE"}


def recorded(release, kind):
    """What the release, and the vLLM that it may be plugged into, list."""
    names = {release.name, release.name.replace("-ascend", "")}
    files = [json.loads((HERE / "options" / f"{name}.json").read_text()) for name in names]
    return [each[kind] for each in files if kind in each]


def present(table):
    return {name: option for name, option in table.known.items() if table.has(name)}


@every_release
def test_the_flags_are_the_releases_own(release):
    [flags] = recorded(release, "flags")
    own = {names.split()[0]: count for names, count in flags.items()}
    ours = {f"--{name}": option.nargs for name, option in present(release.flags).items()}
    assert ours == {name: count for name, count in own.items() if name not in OF_THE_COMMAND}


@every_release
def test_the_variables_are_the_releases_own(release):
    own = set().union(*recorded(release, "variables"))
    assert present(release.variables).keys() - NOT_VLLMS == own


@every_release
def test_every_spelling_is_accepted_or_refused_for_its_feature(release):
    flags = VllmEngine(release).flags
    accepted = flags.names()
    for names, count in recorded(release, "flags")[0].items():
        usual, *others = names.split()
        if usual in OF_THE_COMMAND:
            continue
        for name in (usual, *others):
            if flags.spellings.get(name, name).partition(".")[0] not in accepted:
                words = [name] if count == 0 else [name, "1"]
                with pytest.raises(UnsupportedError, match=r" is for |files are not read"):
                    flags.parse(argparse.ArgumentParser(allow_abbrev=False), words)


def test_all_that_is_modelled_moves_memory_in_some_release():
    releases = RELEASES + ASCEND_RELEASES
    for kind, modelled in (("flags", _flags.MODELLED), ("variables", _variables.MODELLED)):
        tables = [present(getattr(release, kind)) for release in releases]
        moving = {name for table in tables for name, option in table.items() if option.feature}
        assert modelled - moving <= {"dropped-flags", "kv-tokens"}


def test_what_only_tunes_a_feature_is_refused_once_the_feature_is_modelled():
    table = Options(features={"LoRA": "enable-lora/0 max-loras~"})
    assert table.unmodelled([])["max-loras"].feature is None
    assert table.unmodelled(["enable-lora"])["max-loras"].feature == "LoRA"


@pytest.mark.vllm
def test_the_installed_vllm_still_has_the_recorded_lists():
    tool = HERE.parents[1] / "tools" / "refresh_vllm_options.py"
    subprocess.run([sys.executable, tool, "--check"], check=True)


@pytest.mark.parametrize(
    "words",
    [
        "--release-weight-page-cache --enable-cumem-allocator --no-scheduler-reserve-full-isl",
        "--max-loras 4 --disable-lora --kv-offloading-backend lmcache --mamba-backend TRITON",
        '--media-io-kwargs {"video":{"num_frames":8}} --api-server-count 4',
        '--additional-config {"enable_cpu_binding":true} -dpl 1 -dpa 127.0.0.1',
    ],
)
def test_harmless_flags_leave_the_plan_alone(cli, words):
    command = "plan", QWEN3_8B, "--device", "h200", "--json"
    assert cli(*command, *words.split()).json == cli(*command).json


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("--media-io-kwargs.video.backend pynvvideocodec", "decoding video on the card"),
        ('--additional-config {"enable_cpu_binding":true,"enable_kvpp":true}', "'enable_kvpp'"),
        ("--enable-prompt-embeds", "further inputs"),
        ("--engine vllm-0.35 --release-weight-page-cache", "vllm-0.35 has no flag"),
        ("--engine vllm-0.34 --async-scheduling-depth 3", "vllm-0.34 has no flag"),
    ],
)
def test_flags_that_move_memory_or_are_of_a_later_release_are_refused(cli, words, cause):
    result = cli("plan", QWEN3_8B, "--device", "h200", *words.split())
    assert result.code == 2 and cause in result.err


def planned(card="h200", engine=None, settings=(), **environment):
    return plan(QWEN3_8B, card, engine=engine, environment=environment, **dict(settings))


@pytest.mark.parametrize(
    ("card", "name", "value"),
    [
        ("h200", "VLLM_BATCH_INVARIANT", "1"),
        ("h200", "VLLM_VIDEO_LOADER_BACKEND", "pynvvideocodec"),
        ("h200", "PYTORCH_ALLOC_CONF", "expandable_segments:True,per_process_memory_fraction:0.5"),
        ("mi300x", "VLLM_REPLICATE_EMBED", "True"),
        ("ascend-910b-64gb", "VLLM_ASCEND_ENABLE_FLASHCOMM1", "1"),
    ],
)
def test_a_variable_that_moves_memory_is_refused_without_its_value(card, name, value):
    with pytest.raises(UnsupportedError, match=f"this value of {name} is for") as refusal:
        planned(card, **{name: value})
    assert f"={value}" not in str(refusal.value)


def test_a_variable_that_changes_nothing_here_is_ignored():
    idle = {"VLLM_BATCH_INVARIANT": "0", "VLLM_ROCM_USE_AITER": "1", "VLLM_API_KEY": "hunter2"}
    idle |= {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True", "VLLM_KV_CACHE_LAYOUT": ""}
    assert planned(**idle) == planned()
    assert planned("mi300x", VLLM_ROCM_USE_AITER_MOE="1") == planned("mi300x")


def test_a_variable_that_the_release_does_not_read_is_named():
    assert "vllm-0.36 does not read VLLM_USE_V1." in planned(VLLM_USE_V1="1").notes
    planned(engine="vllm-0.34", VLLM_USE_V2_MODEL_RUNNER="0")
    with pytest.raises(UnsupportedError, match="other model runner"):
        planned(engine="vllm-0.33", VLLM_USE_V2_MODEL_RUNNER="0")


def test_a_value_that_vllm_cannot_read_is_refused():
    with pytest.raises(InputError, match="VLLM_MLA_DISABLE must be a whole number"):
        planned(VLLM_MLA_DISABLE="true")


def test_graphs_can_go_unreserved_unless_the_cache_is_extensible():
    off = {"VLLM_MEMORY_PROFILER_ESTIMATE_CUDAGRAPHS": "0"}
    usual, unreserved = (planned(engine="vllm-0.33", **each).memory for each in ({}, off))
    assert unreserved.kv_cache.bytes == usual.kv_cache.bytes + usual.graphs.bytes
    assert planned(**off) == planned()


def test_flashinfers_workspace_counts_only_where_it_is_chosen():
    large = {"VLLM_FLASHINFER_WORKSPACE_BUFFER_SIZE": str(4 * GiB)}
    named = {"attention_backend": "FLASHINFER", "max_num_batched_tokens": 2048}
    usual, larger = (planned(settings=named, **each).memory.kv_cache for each in ({}, large))
    assert usual.bytes - larger.bytes == 4 * GiB - 394 * MiB
    assert planned(**large) == planned()


def test_whether_compiling_counts_towards_the_peak():
    def charged(engine, compile_cache="cold", **environment):
        found = planned("l40s", engine, {"compile_cache": compile_cache}, **environment)
        return any("A first start compiles" in note for note in found.notes)

    assert charged("vllm-0.35") and not charged("vllm-0.36")
    assert charged("vllm-0.36", VLLM_USE_AOT_COMPILE="0")
    assert charged("vllm-0.36", "warm", VLLM_DISABLE_COMPILE_CACHE="1")
    assert not charged("vllm-0.35", VLLM_USE_BREAKABLE_CUDAGRAPH="1")
