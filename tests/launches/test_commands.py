"""A server gives one plan, however its command is kept."""

import json
from pathlib import Path

import pytest

from kvbudget import InputError
from kvbudget.launches import Server, read_launches
from tests.planning.models import QWEN3_8B

FILES = Path(__file__).with_name("files")
FLAGS = [
    *("--max-model-len", 8192, "-pp", 2, "--max-num-seqs", 64, "--gpu-memory-utilization", 0.8),
    *("--no-enable-prefix-caching", "-cc", '{"cudagraph_mode": "PIECEWISE"}'),
]
PARTITION = "VLLM_PP_LAYER_PARTITION=20,16"
OURS = ["--device", "l40s", "--json"]


@pytest.fixture
def expected(cli, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv(*PARTITION.split("="))
        found = cli("plan", QWEN3_8B, *FLAGS, *OURS, "--engine", "vllm-0.35").json
    assert [stage["layers"] for stage in found["stages"]] == [20, 16]
    return found


@pytest.fixture
def script(tmp_path):
    def read(text, name="serve.sh"):
        (tmp_path / name).write_text(text)
        return [Server(launch, "l40s") for launch in read_launches(tmp_path / name)]

    return read


@pytest.mark.parametrize(
    "words",
    [
        ["--engine", "vllm-0.35", PARTITION, "vllm", "serve", QWEN3_8B, *FLAGS],
        [PARTITION, QWEN3_8B, *FLAGS, "--engine", "vllm-0.35"],
        [
            *("--engine", "vllm-0.35", "env", PARTITION, "/opt/bin/python3", "-m"),
            *("vllm.entrypoints.openai.api_server", "--model", QWEN3_8B, *FLAGS),
        ],
        [
            *("sudo", "docker", "run", "--rm", "-it", "--device", "/dev/dri", "--gpus=all"),
            *("-e", PARTITION, "-v", f"{QWEN3_8B.parent}:/m:ro", "-p8000:8000", "--ipc", "host"),
            *("vllm/vllm-openai:v0.35.0", "--model", "/m/qwen3-8b", *FLAGS),
        ],
        ["--engine", "vllm-0.35", f"{PARTITION} vllm serve {QWEN3_8B} -pp 2", *FLAGS],
    ],
    ids=["variables", "variables-alone", "module", "docker", "quoted"],
)
def test_a_pasted_command(cli, expected, words):
    assert cli("plan", "--json", *words, "--device", "l40s").json == expected


def test_a_config_file_yields_to_the_command_line(cli, expected, tmp_path):
    config = tmp_path / "config.yaml"
    config.write_text(
        f"model: {QWEN3_8B}\nmax_model_len: 100\nmax-num-seqs: 64\nenforce-eager: false\n"
        "served-model-name: [a, b]\n"
    )
    flags = FLAGS[:4] + FLAGS[6:]
    words = PARTITION, *flags, "--config", config, *OURS, "--engine", "vllm-0.35"
    assert cli("plan", *words).json == expected


def test_a_script(cli, expected):
    result = cli("plan", "--from", FILES / "serve.sh", *OURS, "--engine", "vllm-0.35")
    assert result.json == expected and "secret" not in result.err


def test_a_manifest_gives_the_release_and_the_card(cli, expected):
    assert cli("plan", "--from", FILES / "deployment.yaml", "--json").json == expected


def test_several_servers_give_several_plans_and_fit_only_together(cli, expected):
    result = cli("plan", "--from", FILES / "compose.yaml", *OURS)
    chat, large = result.json["plans"]
    assert chat == {"server": "chat", **expected}
    assert (large["server"], large["fits"], result.code) == ("large", False, 1)


def test_the_command_line_changes_a_files_flags_and_variables(cli, monkeypatch):
    monkeypatch.setenv("CHAT_LENGTH", "2048")
    plans = cli("plan", "--from", FILES / "compose.yaml", *OURS, "--max-num-seqs", 8).json["plans"]
    assert plans[0]["settings"]["max_model_len"] == 2048
    assert [each["settings"]["max_num_seqs"] for each in plans] == [8, 8]


def test_a_container_does_not_get_the_hosts_variables(cli, monkeypatch):
    monkeypatch.setenv("VLLM_PP_LAYER_PARTITION", "1,2")
    assert cli("plan", *OURS, "docker", "run", "vllm/vllm-openai", QWEN3_8B).code == 0


@pytest.mark.parametrize(
    "lines",
    [
        "N=8\nN=${N:-2}",
        "N=\nN=${N:-'8'}",
        ': "${N:=8}"',
        "export A=8; N=$A",
        "N=2\nunset N\nN=${N-8}",
        "cd /srv && N=8",
        "N=8\nif true; then N=8; fi",
        "N=8 # N=2\nN=2 true",
        "main() {\n N=8\n}\nmain",
        "N=8\ncat <<'X'\nN=2\nvllm serve it's\nX",
        "N=8\r\ntrue \\ \n N=2",
    ],
)
def test_a_scripts_variables(script, lines):
    [server] = script(f"{lines}\nvllm serve m --max-num-seqs=$N")
    assert server.settings == {"max_num_seqs": "8"}


def test_only_what_a_shell_would_split_or_expand_is(script):
    [server] = script("A='-tp 2'\nvllm serve '$A b' $A ${B:+--enforce-eager} \"$@\"")
    assert (server.model, server.settings) == ("$A b", {"tensor_parallel_size": "2"})


@pytest.mark.parametrize(
    "lines",
    [
        "",
        "N=$(touch ran)",
        "N=`touch ran`",
        "if x; then N=1; else N=2; fi",
        "N=1\n[ -n x ] && N=2",
        "case $X in\n a) N=1;;\n *) N=2;;\nesac",
        "for N in 1 2; do",
    ],
)
def test_a_value_that_takes_running_the_script_is_named(script, lines, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text = f"{lines}\nvllm serve m --max-num-seqs $N"
    with pytest.raises(InputError, match=r"value of \$N; set it"):
        script(text)[0].plan()
    monkeypatch.setenv("N", "8")
    assert script(text)[0].settings == {"max_num_seqs": "8"}
    assert not (tmp_path / "ran").exists()


def test_an_unknown_variable_matters_only_if_the_engine_reads_it(script):
    command = f"vllm serve {QWEN3_8B}"
    assert script(f"HF_HOME=$ELSEWHERE {command}")[0].plan().fits
    with pytest.raises(InputError, match=r"\$SPLIT"):
        script(f"VLLM_PP_LAYER_PARTITION=$SPLIT {command}")[0].plan()


def test_an_image_of_a_release_that_is_not_modelled_is_refused(cli):
    result = cli("plan", *OURS, "docker", "run", "vllm/vllm-openai:v0.19.0", QWEN3_8B)
    assert result.code == 2 and "vllm 0.19.0, which is not modelled" in result.err


def test_the_card_chooses_between_engines_with_one_command(script, tmp_path):
    script(f"vllm serve {QWEN3_8B}")
    [launch] = read_launches(tmp_path / "serve.sh")
    assert Server(launch, "ascend-910b-64gb").engine.name.startswith("vllm-ascend")


def test_a_slice_of_a_card_is_not_planned_as_the_card(cli, tmp_path):
    container = {"image": "vllm/vllm-openai", "args": [str(QWEN3_8B)]}
    container["resources"] = {"limits": {"nvidia.com/mig-1g.10gb": 1}}
    pod = {"nodeSelector": {"nvidia.com/gpu.product": "NVIDIA-H200"}, "containers": [container]}
    (tmp_path / "pod.json").write_text(json.dumps({"kind": "Pod", "spec": pod}))
    assert (
        "unknown card 'nvidia.com/mig-1g.10gb'" in cli("plan", "--from", tmp_path / "pod.json").err
    )


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.sh", 'vllm serve m --hf-overrides \'{"api_key": "hunter22"\''),
        ("a.sh", "vllm serve m --my-secret=hunter22"),
        ("a.sh", "export HF_TOKEN=hunter22\nvllm serve $HF_TOKEN/a/b"),
        ("a.sh", "vllm serve https://me:hunter22@host/m"),
        ("a.sh", "vllm serve m --api-key 'hunter22"),
        ("a.yaml", "services:\n a: {HF_TOKEN: hunter22: x}"),
    ],
)
def test_an_error_holds_no_secret(cli, tmp_path, name, text):
    (tmp_path / name).write_text(text)
    result = cli("plan", "--from", tmp_path / name, "--device", "l4")
    assert result.code == 2 and "hunter22" not in result.err and "a fault" not in result.err


DOUBLING = "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(60))


@pytest.mark.timeout(60)
@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("a.yaml", "[" * 500_000, "limits"),
        ("a.yaml", "a0: &a0 [x]\n" + DOUBLING, "limits"),
        ("a.yaml", "kind: &a [*a]", "limits"),
        ("a.yaml", "kind: Pod\nspec: {{ .Values.spec }}: {", "render"),
        ("a.yaml", "services: {a: 1}", "wrong form"),
        ("a.yaml", "a: 1", "no server"),
        ("a.sh", "#" * 3_000_000, "limit"),
        ("a.sh", "A=x\n" + "A=$A$A\n" * 60, "limit"),
        ("a.sh", "${A:-" * 100_000, "no server|never ends"),
        ("a.sh", "vllm serve m\n" * 100, "over 64 servers"),
        ("a.sh", 'A=\'sh -c "$A"\'\nexport A\nsh -c "$A"', "nested"),
    ],
    ids=range(11),
)
def test_a_file_past_the_limits_is_refused(script, name, text, cause):
    with pytest.raises(InputError, match=cause):
        script(text, name)
