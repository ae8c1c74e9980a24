"""Configs and flags as people save and type them."""

import json

import pytest

from kvbudget import GiB, UnsupportedError
from kvbudget.planning import config_fingerprint, plan
from tests.planning.models import CONFIGS, LLAMA_8B, QWEN3_8B

H100 = ("--device", "h100-80gb", "--json")


def assert_refused(result, *causes):
    assert (result.code, result.out) == (2, "")
    assert result.err.count("\n") == 1
    for cause in causes:
        assert cause in result.err


SAVED = {
    "bom": lambda fields: json.dumps(fields).encode("utf-8-sig"),
    "utf-16": lambda fields: json.dumps(fields).encode("utf-16"),
    "crlf": lambda fields: json.dumps(fields, indent=1).replace("\n", "\r\n").encode(),
    "reordered": lambda fields: json.dumps(dict(reversed(fields.items()))).encode(),
    "floats": lambda fields: json.dumps(fields | {"hidden_size": 4096.0}).encode(),
    "nulls": lambda fields: json.dumps(
        dict.fromkeys(
            [
                "head_dim",
                "rope_scaling",
                "sliding_window",
                "quantization_config",
                "text_config",
                "layer_types",
                "torch_dtype",
                "attention_bias",
                "tie_word_embeddings",
                "num_experts",
                "vision_config",
            ]
        )
        | fields
    ).encode(),
}


@pytest.mark.parametrize("save", SAVED.values(), ids=SAVED)
def test_a_config_gives_the_same_plan_however_it_was_saved(model, tmp_path, save):
    (tmp_path / "config.json").write_bytes(save(LLAMA_8B))
    assert plan(tmp_path / "config.json", "l40s") == plan(model(LLAMA_8B), "l40s")


RESAVED = {
    "moved rotary share": CONFIGS["qwen3-next"] | {"partial_rotary_factor": 0.25},
    "renamed family": CONFIGS["ministral"]
    | {"model_type": "mistral", "architectures": ["MistralForCausalLM"]},
    "tied inner default": {
        "model_type": "qwen3_vl_moe",
        "tie_word_embeddings": False,
        "text_config": CONFIGS["qwen3-moe"] | {"model_type": "qwen3_vl_moe_text"},
    },
    "tied outer default": {"model_type": "mistral3", "text_config": CONFIGS["mistral"]},
}


@pytest.mark.parametrize("config", RESAVED.values(), ids=RESAVED)
def test_a_config_gives_the_same_plan_once_transformers_has_saved_it(model, tmp_path, config):
    transformers = pytest.importorskip("transformers")
    folder = model(config)
    transformers.AutoConfig.from_pretrained(folder).save_pretrained(tmp_path)
    saved, published = (plan(each, "h200", language_model_only=True) for each in (tmp_path, folder))
    assert saved == published


def test_a_fingerprint_follows_the_model_and_not_the_file():
    same = dict(reversed(LLAMA_8B.items())) | {"moe_intermediate_size": None, "use_cache": True}
    assert config_fingerprint(same) == config_fingerprint(LLAMA_8B)
    assert config_fingerprint(CONFIGS["llama"]) != config_fingerprint(LLAMA_8B)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "not valid JSON"),
        (json.dumps(LLAMA_8B)[:80], "not valid JSON"),
        ("[" * 100_000, "not valid JSON"),
        ("[]", "JSON object"),
        ("{}", "model_type"),
        ('{"model_type": "llama"}', "hidden_size"),
    ],
    ids=["empty", "truncated", "nested", "list", "no fields", "no sizes"],
)
def test_a_broken_config_is_refused(cli, tmp_path, text, cause):
    (tmp_path / "config.json").write_text(text)
    assert_refused(cli("plan", tmp_path, *H100), cause)


def test_a_missing_or_huge_config_is_refused(cli, tmp_path):
    assert_refused(cli("plan", tmp_path, *H100), "config.json", "No such file")
    assert_refused(cli("plan", tmp_path / "absent", *H100), "does not exist")
    with (tmp_path / "config.json").open("wb") as file:
        file.truncate(GiB)
    assert_refused(cli("plan", tmp_path, *H100), "over the limit")


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"num_hidden_layers": 10**9}, "num_hidden_layers"),
        ({"hidden_size": "4096"}, "hidden_size"),
        ({"num_attention_heads": 0}, "num_attention_heads"),
        ({"vocab_size": -1}, "vocab_size"),
        ({"hidden_size": 10**8, "intermediate_size": 10**8}, "check the config's sizes"),
        ({"rope_scaling": {"factor": float("nan")}}, "factor"),
        ({"layer_types": ["full_attention"]}, "lists 1 layers"),
        ({"layer_types": ["conv"] * 32}, "'conv' layers"),
        ({"model_type": "jamba"}, "'jamba'"),
        ({"index_topk": 2048}, "sparse attention"),
        ({"kv_lora_rank": 512}, "latent attention"),
        ({"num_local_experts": 8}, "mixture of experts"),
        ({"cross_attention_layers": [3]}, "cross-attention"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "SequenceClassification"),
        ({"quantization_config": {"quant_method": "bitsandbytes"}}, "bitsandbytes"),
        (
            {
                "quantization_config": {
                    "quant_method": "gptq",
                    "dynamic": {"+:.*mlp.*": {"bits": 8}},
                }
            },
            "mixed-precision gptq",
        ),
    ],
    ids=str,
)
def test_an_absurd_or_unmodelled_config_is_refused_by_name(cli, model, changes, cause):
    assert_refused(cli("plan", model(LLAMA_8B, **changes), *H100), cause)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        *((f"--gpu-memory-utilization {value}", "utilization") for value in (0, -1, "nan", "90%")),
        ("--gpu-memory-utilization 90", "write 0.9"),
        ("--kv-cache-memory-bytes -5", "negative"),
        ("--kv-cache-memory-bytes=-5GiB", "negative"),
        ("--device -24GiB", "negative"),
        ("--device h1000", "h1000"),
        ("--device 0", "BACKEND:0"),
        ("--device 2xl40s", "--device l40s --tensor-parallel-size 2"),
        ("--device tpu:0", "tpu"),
        ("--engine tgi", "vllm-0.35"),
        ("-tp 3", "does not divide the model's 32 attention heads"),
        ("-tp 0", "--tensor-parallel-size"),
        ("-pp 40", "36 layers"),
        ("--max-model-len 1M", "limit of 40960"),
        ("--block-size 24", "multiple of 16"),
        ("--max-num-seqs 512 --max-num-batched-tokens 256", "--max-num-seqs"),
        ("--no-enable-chunked-prefill --max-num-batched-tokens 2048", "chunked prefill"),
        ("--enable-extensible-kv-cache --kv-cache-memory-bytes 9G", "fixed cache size"),
        ("--kv-cache-dtype octave_k3v4", "not modelled"),
        ("--quantization awq", "unquantized checkpoint"),
        ("--speculative-config {}", "needs a draft"),
        ("--speculative_config.method ngram", "num_speculative_tokens"),
        ("--enable-tower-connector-lora", "LoRA"),
        ("--offload-group-size=8", "offloading"),
        ("--max-model-length 4096", "did you mean --max-model-len?"),
        ("-cc.mode 1", "'mode' 1"),
        ("-cc.splitting_ops []", "'splitting_ops'"),
        ("-cc.cudagraph_mode everything", "FULL_AND_PIECEWISE"),
        ("--load-format bitsandbytes", "bitsandbytes weights"),
        ("--max-logprobs -1", "--max-logprobs -1"),
        ("--runner pooling", "--runner pooling"),
        ("--attention-backend flashmla", "only for latent attention"),
        ("--attention-backend turboquant", "not modelled"),
        ("--max-num 8", "--max-num"),
        ("second-model", "one model"),
    ],
)
def test_a_bad_flag_is_refused(cli, flags, cause):
    assert_refused(cli("plan", QWEN3_8B, *H100, *flags.split()), cause)


def test_the_last_of_two_spellings_wins_and_json_fields_merge(cli):
    flags = ("-tp", 4, "--tensor_parallel_size", 2, "--enforce-eager", "--no_enforce_eager")
    flags += ("--hf-overrides", '{"max_position_embeddings": 4096}')
    flags += ("--hf-overrides.rope_scaling.factor=2",)
    found = cli("plan", *H100, "--", QWEN3_8B, *flags).json
    assert found["settings"]["tensor_parallel_size"] == 2
    assert found["settings"]["max_model_len"] == 8192
    assert found["memory"]["graphs"]["bytes"] > 0


@pytest.mark.parametrize(
    ("pasted", "plain"),
    [
        ("--tensor-parallel 2 --gpu-memory-util 0.9", "-tp 2 --gpu-memory-utilization 0.9"),
        ("--kv-cache-memory 9G", "--kv-cache-memory-bytes 9G"),
        ("--runner generate --cpu-offload-gb 0 --no-enable-lora -dcp 1 --load-format auto", ""),
        ("-dp 2 --data-parallel-size-local 2", "-dp 2"),
        ("-O3 -cc.mode 3 -cc.cache_dir x", ""),
        ("-O0", "--enforce-eager"),
        ("-O 1", "-cc.cudagraph_mode PIECEWISE"),
        ("--cudagraph-capture-sizes 1 2 4", "--max-cudagraph-capture-size 4"),
        ("--attention-config.backend FLASHINFER", "--attention-backend flashinfer"),
        (
            "--hf-overrides.rope_scaling.rope_type yarn --hf-overrides.rope_scaling.factor 4",
            '--hf-overrides {"rope_scaling":{"rope_type":"yarn","factor":4}}',
        ),
    ],
)
def test_flags_that_vllm_treats_alike_give_the_same_plan(cli, pasted, plain):
    found, expected = (cli("plan", QWEN3_8B, *H100, *each.split()) for each in (pasted, plain))
    assert found.json == expected.json


def test_the_start_of_a_pasted_command_is_dropped_or_explained(cli):
    module = ("python3", "-m", "vllm.entrypoints.openai.api_server", "--model", QWEN3_8B)
    assert cli("plan", *H100, *module).json == cli("plan", *H100, QWEN3_8B).json
    pasted = cli("plan", *H100, "HF_TOKEN=hunter2", "vllm", "serve", QWEN3_8B)
    assert pasted == cli("plan", *H100, QWEN3_8B)


def test_a_pasted_serve_command_is_read_in_either_spelling(cli):
    plain = cli("plan", QWEN3_8B, *H100, "--tensor-parallel-size", 2, "--max-model-len", 32768)
    pasted = cli(
        *("plan", *H100, "vllm", "serve", "--port", 8000, QWEN3_8B, "--tensor_parallel_size=2"),
        *("--api-key", "hunter2", "--max_model_len", "32K", "--trust_remote_code"),
        *("--served-model-name", "a", "b", "--override-generation-config.top_k", 20),
    )
    assert pasted.json == plain.json
    assert "--port --api-key --trust-remote-code --served-model-name" in pasted.err
    assert "hunter2" not in pasted.err


@pytest.mark.parametrize(
    ("size", "nbytes"), [("24GiB", 24 * GiB), ("24 gb", 24 * 10**9), ("40.5G", 81 * GiB // 2)]
)
def test_a_device_may_be_a_size(size, nbytes):
    assert plan(QWEN3_8B, size, advice=False).memory.total.bytes == nbytes


def test_an_unknown_setting_is_refused_in_python_too():
    with pytest.raises(UnsupportedError, match="--enable-dbo"):
        plan(QWEN3_8B, "h200", enable_dbo=True)


def test_a_nested_text_config_takes_its_familys_defaults(model):
    text = {key: CONFIGS["gemma3"][key] for key in ("hidden_size", "intermediate_size")}
    text |= {"num_hidden_layers": 14, "sliding_window": 1024}
    nested = model({"model_type": "gemma3", "text_config": text})
    flat = plan(model("gemma3", max_position_embeddings=None), "l4")
    assert plan(nested, "l4", language_model_only=True) == flat
    assert plan(nested, "l4", limit_mm_per_prompt={"image": 0, "video": 0}) == flat
    assert plan(nested, "l4", limit_mm_per_prompt={"image": {"count": 0}}) == flat
    assert plan(nested, "l4", limit_mm_per_prompt={"video": 0}) != flat


def test_disabling_a_window_caps_the_context_only_where_the_model_has_one(model):
    def length(name):
        return plan(model(name), "h200", disable_sliding_window=True).settings["max_model_len"]

    assert (length("mistral"), length("qwen2")) == (4096, 32768)


def test_overrides_can_lengthen_the_context():
    longer = {"max_position_embeddings": 131072, "rope_scaling": {"rope_type": "yarn", "factor": 4}}
    assert plan(QWEN3_8B, "h200", hf_overrides=longer).settings["max_model_len"] == 131072


def test_a_models_name_stays_text_in_the_terminal(cli, tmp_path):
    folder = tmp_path / "[red]x\x1b[2J"
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(LLAMA_8B))
    assert "[red]x\\x1b[2J on " in cli("plan", folder, "--device", "h200").out
