"""A transformers model on a torch device, and a batch like an engine's profile run."""

import importlib.util
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import attrs

from kvbudget._errors import BackendUnavailableError, InputError, UnsupportedError

OnProgress = Callable[[int], None]
_OWN_WORKLOAD = "profile it with your own loader, as MODULE:FUNCTION"


@attrs.frozen(kw_only=True)
class Batch:
    """An engine's token budget, spread evenly over as many requests as it may run at once."""

    requests: int
    tokens_each: int

    @classmethod
    def filling(cls, max_num_batched_tokens: int, max_num_seqs: int) -> "Batch":
        requests = min(max_num_batched_tokens, max_num_seqs)
        return cls(requests=requests, tokens_each=-(-max_num_batched_tokens // requests))


class LanguageModel:
    """A model that transformers itself implements. A repository's own code is never run."""

    def __init__(self, fields: Mapping[str, Any], dtype: str) -> None:
        for package in "torch", "transformers":
            if importlib.util.find_spec(package) is None:
                raise BackendUnavailableError(
                    f"profiling a model needs {package}; install kvbudget's `profile` extra"
                )
        import torch
        import transformers

        text_fields = fields.get("text_config") or {}
        if fields.get("quantization_config") or text_fields.get("quantization_config"):
            raise UnsupportedError(
                "the model is quantized, and transformers does not hold quantized weights as an "
                f"engine does; use `kvbudget plan`, or {_OWN_WORKLOAD}"
            )
        model_type = fields.get("model_type")
        if not isinstance(model_type, str) or model_type not in transformers.CONFIG_MAPPING:
            raise UnsupportedError(
                f"transformers {transformers.__version__} has no model of type {model_type!r}, and "
                f"a repository's own code is never run; upgrade transformers, or {_OWN_WORKLOAD}"
            )
        with _reported("read the config"):
            self._config = transformers.CONFIG_MAPPING[model_type].from_dict(dict(fields))
        if type(self._config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
            self._family: Any = transformers.AutoModelForImageTextToText
        elif type(self._config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
            self._family = transformers.AutoModelForCausalLM
        else:
            raise UnsupportedError(f"{model_type} models do not generate text; {_OWN_WORKLOAD}")
        self._options = {"dtype": getattr(torch, dtype), "trust_remote_code": False}
        self._model: Any = None
        self._device = ""

    def load_dummy(self, device: str, on_progress: OnProgress) -> None:
        """Make random weights on the device, reporting the bytes of each as it is made."""
        import torch

        def report(_module: object, _name: str, parameter: Any) -> None:
            if parameter is not None:
                on_progress(parameter.nbytes)

        hook = torch.nn.modules.module.register_module_parameter_registration_hook(report)
        with hook, torch.device(device), _reported("build the model"):
            self._model = self._family.from_config(self._config, **self._options).eval()
        self._device = device

    def load(self, source: str, revision: str | None, device: str, on_progress: OnProgress) -> None:
        """Read a checkpoint's safetensors, and move them to the device."""
        with _reported(f"load the weights of {source}"):
            model = self._family.from_pretrained(
                source,
                config=self._config,
                revision=revision,
                use_safetensors=True,
                **self._options,
            )
        for parameter in model.parameters():
            parameter.data = parameter.data.to(device)
            on_progress(parameter.nbytes)
        self._model, self._device = model.to(device).eval(), device

    def run(self, batch: Batch) -> None:
        """One forward pass without a KV cache, then one token sampled for each request."""
        import torch

        vocabulary = self._model.get_input_embeddings().num_embeddings
        with torch.inference_mode(), _reported("run the batch"):
            # Varied tokens spread over the experts, as real requests do.
            shape = batch.requests, batch.tokens_each
            tokens = torch.randint(vocabulary, shape, device=self._device)
            logits = self._model(input_ids=tokens, use_cache=False, logits_to_keep=1).logits
            logits[:, -1].to(torch.float32, copy=True).argmax(-1)


@contextmanager
def _reported(task: str) -> Iterator[None]:
    import torch

    try:
        yield
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # Model code meets a bad config with errors of every type.
        reason = f"{type(error).__name__}: {error}".splitlines()[0]
        raise InputError(f"transformers could not {task} ({reason})") from error
