"""A transformers model on a torch device, and a batch like an engine's profile run."""

import importlib.util
import math
import re
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import Any

from kvbudget._errors import BackendUnavailableError, InputError, UnsupportedError
from kvbudget.models._config import MOST_LAYERS
from kvbudget.profiling._failures import reported

OnLoaded = Callable[[int], None]
OWN_WORKLOAD = "profile it with your own loader, as MODULE:FUNCTION"
_OTHER_HEAD = re.compile(r"\b\w+(Classification|QuestionAnswering|RewardModel)\b")


class LanguageModel:
    """A model that transformers itself implements. A repository's own code is never run.

    ``dtype="auto"`` is the config's if that has 16 bits, and bfloat16 otherwise.
    """

    def __init__(self, fields: Mapping[str, Any], dtype: str) -> None:
        for package in "torch", "transformers":
            if importlib.util.find_spec(package) is None:
                raise BackendUnavailableError(
                    f"profiling a model needs {package}; install kvbudget's `profile` extra"
                )
        import torch
        import transformers

        model_type = fields.get("model_type")
        if not isinstance(model_type, str) or model_type not in transformers.CONFIG_MAPPING:
            raise UnsupportedError(
                f"transformers {transformers.__version__} has no model of type {model_type!r}, and "
                f"a repository's own code is never run; upgrade transformers, or {OWN_WORKLOAD}"
            )
        with _doing("read the config"):
            self._config = transformers.CONFIG_MAPPING[model_type].from_dict(_vetted(fields))
        if type(self._config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
            self._family: Any = transformers.AutoModelForImageTextToText
        elif type(self._config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
            self._family = transformers.AutoModelForCausalLM
        else:
            raise UnsupportedError(f"{model_type} is not a causal language model; {OWN_WORKLOAD}")
        if other := _OTHER_HEAD.search(str(self._config.architectures)):
            raise UnsupportedError(f"{other[0]} is not a causal language model; {OWN_WORKLOAD}")
        if dtype == "auto":
            dtype = "float16" if self._config.dtype == torch.float16 else "bfloat16"
        self.dtype = dtype
        self._options = {"dtype": getattr(torch, dtype), "trust_remote_code": False}
        self._model: Any = None

    def load_dummy(self, device: str, on_loaded: OnLoaded) -> None:
        """Make random weights on the device, reporting the bytes of each as it is made."""
        import torch

        def report(_module: object, _name: str, parameter: Any) -> None:
            if parameter is not None:
                on_loaded(parameter.nbytes)

        hook = torch.nn.modules.module.register_module_parameter_registration_hook(report)
        with hook, torch.device(device), _doing("build the model"):
            self._model = self._family.from_config(self._config, **self._options).eval()

    def load(self, source: str, revision: str | None, device: str, on_loaded: OnLoaded) -> None:
        """Read a checkpoint's safetensors, and move them to the device."""
        options = {"revision": revision, "use_safetensors": True, "use_kernels": False}
        with _doing(f"load the weights of {source}"):
            model = self._family.from_pretrained(
                source, config=self._config, **options, **self._options
            )
            for parameter in model.parameters():
                parameter.data = parameter.data.to(device)
                on_loaded(parameter.nbytes)
            self._model = model.to(device).eval()

    def unload(self) -> None:
        self._model = None

    def run(self, tokens: int, requests: int) -> None:
        """One forward pass over ``tokens`` without a KV cache, then one sample for each request."""
        import torch

        model = self._model
        positions = getattr(model.config.get_text_config(), "max_position_embeddings", None)
        shape = _batch_shape(tokens, requests, positions or tokens)

        def last_of_each_request(_head: object, inputs: tuple[Any, ...]) -> Any:
            return inputs[0][:requests, -1:].contiguous()

        with (
            _doing("run the batch"),
            torch.inference_mode(),
            model.get_output_embeddings().register_forward_pre_hook(last_of_each_request),
        ):
            # Varied tokens spread over the experts, as real requests do.
            vocabulary = model.get_input_embeddings().num_embeddings
            batch = torch.randint(vocabulary, shape, device=model.device)
            logits = model(input_ids=batch, use_cache=False).logits
            logits[:, -1].to(torch.float32, copy=True).argmax(-1)


def _batch_shape(tokens: int, requests: int, longest: int) -> tuple[int, int]:
    """Rows of equal length, at least one for each request, that hold few tokens to spare."""
    rows = max(requests, -(-tokens // longest))
    width = tokens // rows
    return min((rows, -(-tokens // rows)), (-(-tokens // width), width), key=math.prod)


def _vetted(fields: Mapping[str, Any]) -> dict[str, Any]:
    """Drop the fields by which a config can name kernels to download, or a file to unpickle."""
    for name in "num_hidden_layers", "n_layer", "num_layers":
        if isinstance(layers := fields.get(name), int) and layers > MOST_LAYERS:
            raise InputError(f"{name} is {layers:,}, above the limit of {MOST_LAYERS:,}")
    return {
        name: _vetted(value) if isinstance(value, dict) else value
        for name, value in fields.items()
        if "_implementation" not in name and name != "transformers_weights"
    }


def _doing(task: str) -> AbstractContextManager[None]:
    return reported(lambda _: f"transformers could not {task}")
