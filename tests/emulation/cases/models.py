"""Training steps, streams, graphs and transformers models. Those named app_ are whole jobs."""

import threading
from functools import partial

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.emulation.cases.defining import (
    BRAIN,
    CASES,
    HALF,
    SINGLE,
    backward,
    case,
    floats,
    indices,
)


def perceptron():
    layers = nn.Linear(1024, 4096), nn.GELU(), nn.LayerNorm(4096), nn.Linear(4096, 1024)
    return nn.Sequential(*layers).cuda(), torch.randn(2048, 1024, device="cuda")


def training(make_optimizer, *, autocast=False):
    model, batch = perceptron()
    optimizer = make_optimizer(model.parameters())

    def step():
        for _ in range(2):
            optimizer.zero_grad()
            with torch.autocast("cuda", dtype=BRAIN, enabled=autocast):
                loss = model(batch).pow(2).mean()
            loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()

    return step


CASES["train_adamw"] = partial(training, torch.optim.AdamW)
CASES["train_adamw_fused"] = partial(training, partial(torch.optim.AdamW, fused=True))
CASES["train_sgd"] = partial(training, partial(torch.optim.SGD, momentum=0.9))
CASES["train_autocast"] = partial(training, torch.optim.AdamW, autocast=True)


@case
def autocast_inference():
    model, batch = perceptron()
    return torch.no_grad()(torch.autocast("cuda")(lambda: model(batch).softmax(-1)))


@case
def checkpointed():
    model, batch = perceptron()
    return lambda: checkpoint(model, model(batch), use_reentrant=False).sum().backward()


@case
def matmul_in_thread_and_stream():
    matrix = floats(2048, 4096)()

    def step():
        matrix @ matrix.t()
        thread = threading.Thread(target=lambda: matrix @ matrix.t())
        thread.start()
        thread.join()
        with torch.cuda.stream(torch.cuda.Stream()):
            return matrix @ matrix.t()

    return step


@case
def graph_capture():
    model, batch = perceptron()

    @torch.no_grad()
    def step():
        model(batch)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            output = model(batch)
        graph.replay()
        return graph, output

    return step


@case
def encoder_layer_backward():
    layer = nn.TransformerEncoderLayer(512, 8, batch_first=True, device="cuda")
    return partial(backward(layer), torch.randn(8, 512, 512, device="cuda"))


@case
def block_used_on_another_stream():
    stream = torch.cuda.Stream()

    def step():
        floats(2048, 4096)().record_stream(stream)
        torch.cuda.synchronize()
        return floats(2048, 4096)()

    return step


@case
def convolutional_training():
    def block(inputs, outputs):
        return nn.Conv2d(inputs, outputs, 3, padding=1), nn.BatchNorm2d(outputs), nn.ReLU()

    layers = *block(3, 64), nn.MaxPool2d(2), *block(64, 128), nn.AdaptiveAvgPool2d(1)
    return partial(backward(nn.Sequential(*layers).cuda()), floats(32, 3, 128, 128)())


@case
def recurrent():
    layer = nn.LSTM(512, 512, device="cuda")
    return partial(torch.no_grad()(layer), torch.randn(16, 256, 512, device="cuda"))


def language_model(model_type, mode, **settings):
    from transformers import AutoConfig, AutoModelForCausalLM

    sizes = {"hidden_size": 1024, "num_hidden_layers": 2, "num_attention_heads": 8}
    config = AutoConfig.for_model(model_type, vocab_size=32000, **sizes, **settings)
    with torch.device("cuda"):
        model = AutoModelForCausalLM.from_config(config, dtype=BRAIN)
        tokens = torch.randint(32000, (4, 512))
    if mode == "train":
        return lambda: model(tokens, labels=tokens).loss.backward()
    if mode == "generate":
        options = {"max_new_tokens": 4, "min_new_tokens": 4, "do_sample": True, "top_p": 0.9}
        return partial(model.eval().generate, tokens, **options)
    return partial(torch.inference_mode()(model.eval()), tokens)


GROUPED = {"intermediate_size": 2816, "num_key_value_heads": 2}
EXPERTS = {"num_experts": 16, "num_experts_per_tok": 4, "moe_intermediate_size": 512, **GROUPED}
for mode in "forward", "train", "generate":
    CASES[f"llama_{mode}"] = partial(language_model, "llama", mode, **GROUPED)
    CASES[f"moe_{mode}"] = partial(language_model, "qwen3_moe", mode, **EXPERTS)
CASES["gpt2_forward"] = partial(language_model, "gpt2", "forward")
CASES["gemma_forward"] = partial(
    language_model, "gemma3_text", "forward", sliding_window=128, **GROUPED
)


def built(task, model_type, dtype=BRAIN, **settings):
    import transformers

    config = transformers.AutoConfig.for_model(model_type, **settings)
    with torch.device("cuda"):
        return getattr(transformers, f"AutoModelFor{task}").from_config(config, dtype=dtype)


def fine_tuning(model, *, autocast=False, **inputs):
    optimizer = torch.optim.AdamW(model.train().parameters())

    def step():
        for _ in range(2):
            with torch.autocast("cuda", enabled=autocast):
                loss = model(**inputs).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()

    return step


def text(requests, tokens):
    batch = indices(20000, requests, tokens)()
    return {"input_ids": batch, "labels": batch}


def padded(requests, tokens):
    mask = torch.ones(requests, tokens, dtype=torch.int64).triu_()
    return {"input_ids": indices(20000, requests, tokens)(), "attention_mask": mask.cuda()}


def pictures(count, dtype):
    return {
        "pixel_values": floats(count, 3, 224, 224, dtype=dtype)(),
        "labels": indices(2, count)(),
    }


def serving(model, inputs, **options):
    return partial(model.eval().generate, **inputs, max_new_tokens=6, min_new_tokens=6, **options)


DECODER = {"hidden_size": 1536, "intermediate_size": 4096, "num_hidden_layers": 3}
DECODER |= {"num_attention_heads": 12, "num_key_value_heads": 4, "pad_token_id": 0}


@case
def app_qwen3_padded_generation():
    return serving(built("CausalLM", "qwen3", **DECODER), padded(6, 700))


@case
def app_phi3_sampled_generation():
    model = built("CausalLM", "phi3", HALF, **DECODER)
    return serving(model, padded(24, 200), do_sample=True, top_k=40, repetition_penalty=1.1)


@case
def app_mistral_long_prompt():
    model = built("CausalLM", "mistral", sliding_window=1024, **DECODER)
    return serving(model, {"input_ids": indices(20000, 1, 6000)()})


@case
def app_mixtral_generation():
    return serving(built("CausalLM", "mixtral", **DECODER), padded(3, 900))


@case
def app_opt_generation():
    return serving(built("CausalLM", "opt", HALF, num_hidden_layers=3), padded(10, 300))


@case
def app_gemma2_eager_training():
    model = built("CausalLM", "gemma2", vocab_size=64000, attn_implementation="eager", **DECODER)
    return fine_tuning(model, **text(2, 768))


@case
def app_llama_checkpointed_training():
    model = built("CausalLM", "llama", **DECODER)
    model.gradient_checkpointing_enable()
    return fine_tuning(model, **text(6, 1500))


@case
def app_mixtral_training():
    return fine_tuning(built("CausalLM", "mixtral", **DECODER), **text(3, 640))


@case
def app_gpt2_mixed_precision_training():
    model = built("CausalLM", "gpt2", SINGLE, n_layer=3)
    return fine_tuning(model, autocast=True, **text(5, 1000))


@case
def app_bert_training():
    return fine_tuning(built("MaskedLM", "bert", SINGLE, num_hidden_layers=3), **text(12, 384))


@case
def app_t5_training():
    model = built("Seq2SeqLM", "t5", num_layers=2, decoder_start_token_id=0)
    return fine_tuning(model, **text(8, 256))


@case
def app_vit_training():
    model = built("ImageClassification", "vit", SINGLE, num_hidden_layers=3)
    return fine_tuning(model, autocast=True, **pictures(48, SINGLE))


@case
def app_resnet_training():
    return fine_tuning(built("ImageClassification", "resnet", SINGLE), **pictures(24, SINGLE))


@case
def app_convnext_inference():
    model, inputs = built("ImageClassification", "convnext", HALF).eval(), pictures(40, HALF)
    return torch.no_grad()(lambda: model(**inputs))


@case
def app_whisper_encoding():
    encoder = built("SpeechSeq2Seq", "whisper", HALF).eval().get_encoder()
    return partial(torch.no_grad()(encoder), floats(12, 80, 3000, dtype=HALF)())
