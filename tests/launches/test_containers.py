"""What a container's description says besides its command: its image, cards and secrets."""

import json
import shlex

import pytest

from tests.planning.models import QWEN3_8B

IMAGE = "vllm/vllm-openai:v0.36.0"
SERVE = ["vllm", "serve", str(QWEN3_8B)]
L40S = {"nvidia.com/gpu.product": "NVIDIA-L40S"}


@pytest.fixture
def planned(cli, tmp_path):
    def plan(document, *words):
        (tmp_path / "servers.yaml").write_text(json.dumps(document))
        return cli("plan", "--from", tmp_path / "servers.yaml", *words)

    return plan


def pod(*args, labels=L40S, affinity=None, **fields):
    container = {"image": IMAGE, "args": [str(QWEN3_8B), *args], **fields}
    spec = {"nodeSelector": labels, "affinity": affinity, "containers": [container]}
    return {"kind": "Pod", "spec": spec}


def service(share, card, **fields):
    deploy = {"resources": {"reservations": {"devices": [{"device_ids": [card]}]}}}
    command = f"{QWEN3_8B} --gpu-memory-utilization {share} --max-model-len 2048"
    return {"image": IMAGE, "command": command, "deploy": deploy, **fields}


@pytest.mark.parametrize(
    ("before", "status"),
    [
        (["CUDA_VISIBLE_DEVICES=3"], 1),
        (["CUDA_VISIBLE_DEVICES=3,1"], 0),
        (["docker", "run", "--gpus", '"device=0"', IMAGE], 1),
        (["docker", "run", "--gpus", '"device=0,2"', IMAGE], 0),
        (["docker", "run", "--gpus=1", IMAGE], 1),
        (["docker", "run", "--gpus", "all", IMAGE], 0),
        (["uv", "run"], 0),
    ],
)
def test_a_command_needs_the_cards_that_it_splits_over(cli, before, status):
    result = cli("plan", "--device", "l40s", *before, *SERVE, "-tp", 2)
    assert (result.code, "is granted 1" in result.out) == (status, bool(status))


def test_a_pod_needs_them_too_unless_it_is_one_of_several_nodes(planned):
    one = {"limits": {"nvidia.com/gpu": "1"}}
    assert planned(pod("-tp", "2", resources=one)).code == 1
    assert planned(pod("-tp", "2", resources={"limits": {"huawei.com/Ascend910": 1}})).code == 1
    assert planned(pod("-tp", "2", "--distributed-executor-backend=ray", resources=one)).code == 0


@pytest.mark.parametrize(
    ("second", "status"),
    [
        (service(0.45, "0"), 0),
        (service(0.6, "0"), 1),
        (service(0.6, "1"), 0),
        (service(0.6, "0", profiles=["other"]), 0),
    ],
)
def test_services_on_one_card_must_fit_together(planned, second, status):
    services = {"first": service(0.45, "0"), "second": second}
    words = "--device", "h100-80gb", "--engine", "vllm-0.33"  # Later ones take what there is.
    assert planned({"services": services}, *words).code == status


@pytest.mark.parametrize(("fraction", "status"), [(0.3, 1), (0.8, 0)])
def test_a_fraction_of_free_memory_is_of_what_the_earlier_service_leaves(planned, fraction, status):
    def sglang(share):
        command = f"sglang serve --model-path {QWEN3_8B} --mem-fraction-static {share}"
        return service(0, "0", image="lmsysorg/sglang", command=command)

    services = {"first": sglang(0.4), "second": sglang(fraction)}
    result = planned({"services": services}, "--device", "h100-80gb")
    assert result.code == status and "starts after first" in result.err


def test_a_suggested_command_keeps_its_json_and_loses_its_secrets(planned):
    extra = {"password": "83920174", "headers": {"Authorization": "Bearer sk-hidden"}}
    extra |= {"url": "redis://cache/0?sig=sk-hidden", "size": 5}
    config = json.dumps({"kv_connector_extra_config": extra})
    error = planned(pod("--enable-dbo", "--kv-transfer-config", config)).err
    words = shlex.split(error.partition("can answer: ")[2])
    shown = json.loads(words[words.index("--kv-transfer-config") + 1])
    assert shown["kv_connector_extra_config"]["size"] == 5
    assert "sk-hidden" not in error and "83920174" not in error


def test_a_refusal_on_one_card_leaves_the_others_plans(cli):
    result = cli("plan", QWEN3_8B, "--device", "t4,h200", "--dtype", "bfloat16")
    assert result.code == 2 and "H200" in result.out and result.err.startswith("kvbudget: t4")


def test_a_pod_must_fit_on_every_card_that_the_scheduler_may_choose(planned):
    either = {"key": "nvidia.com/gpu.product", "operator": "In", "values": ["Tesla-T4", "H200"]}
    terms = {"nodeSelectorTerms": [{"matchExpressions": [either]}]}
    affinity = {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": terms}}
    assert planned(pod(labels={}, affinity=affinity)).code == 1
    assert planned(pod(), "--device", "t4,h200").code == 0


@pytest.mark.parametrize(
    "label",
    [
        {"cloud.google.com/gke-gpu-partition-size": "1g.10gb"},
        {"nvidia.com/mig.config": "all-1g.10gb"},
    ],
)
def test_a_slice_is_not_planned_as_its_card(planned, label):
    result = planned(pod(labels={"accelerator": "nvidia-a100-80gb", **label}))
    assert result.code == 2 and "1g.10gb" in result.err


@pytest.mark.parametrize(
    ("image", "status", "said"),
    [
        ("mycorp/vllm:v0.10.2", 2, "0.10.2"),
        ("rocm/vllm:rocm7.0.0_vllm_0.11.2_20251210", 2, "0.11.2"),
        ("mycorp/vllm:25.09-py3", 0, "does not show its release"),
    ],
)
def test_the_release_of_anothers_image(cli, image, status, said):
    result = cli("plan", "--device", "l40s", "docker", "run", image, *SERVE)
    assert result.code == status and said in result.err


@pytest.mark.parametrize(
    ("image", "said"), [("vllm/vllm-openai:$NO_TAG", "$NO_TAG"), ("mycorp/server:3", "--engine")]
)
def test_a_server_of_an_unknown_image_is_neither_dropped_nor_guessed(planned, image, said):
    unknown = {"image": image, "command": f"--model {QWEN3_8B}"}
    document = {"services": {"known": service(0.9, "0"), "unknown": unknown}}
    result = planned(document, "--device", "l40s")
    assert result.code == 2 and said in result.err
    assert planned(document, "--device", "l40s", "--engine", "vllm").code == 0


def test_a_secret_that_the_cluster_supplies_is_not_asked_for(planned):
    def supplied(name):
        return pod(env=[{"name": name, "valueFrom": {"secretKeyRef": {"name": "s", "key": "k"}}}])

    assert planned(supplied("VLLM_API_KEY")).code == 0
    assert "$VLLM_MLA_DISABLE" in planned(supplied("VLLM_MLA_DISABLE")).err


@pytest.mark.parametrize(
    "args",
    [
        ["m", "--api-key sk-hidden"],
        ["m", "--unheard-of sk-hidden"],
        ["owner/m --api-key sk-hidden --port 1"],
        ["https://store.example/m?sig=sk-hidden"],
    ],
)
def test_a_secret_in_a_malformed_item_is_not_echoed(planned, args):
    document = pod()
    document["spec"]["containers"][0]["args"] = args
    result = planned(document)
    assert result.code == 2 and "sk-hidden" not in result.out + result.err
