"""Reading a model's configs and safetensors headers from the Hugging Face Hub."""

from collections.abc import Iterator
from pathlib import Path

import huggingface_hub as hub
from huggingface_hub import errors
from huggingface_hub.utils.tqdm import disable_progress_bars

from kvbudget._errors import InputError
from kvbudget.planning._models.checkpoint import Tensor


class Repository:
    def __init__(self, name: str, revision: str | None) -> None:
        self._name = name
        self._revision = revision

    def offline_config(self) -> Path | None:
        """The cached config if the Hub will not serve the model; None if it will.

        A download retries for half a minute without a network, hence this one request first.
        """
        try:
            url = hub.hf_hub_url(self._name, "config.json", revision=self._revision)
            hub.get_hf_file_metadata(url)
        except errors.HFValidationError as error:
            raise self._refusal(error) from None
        except Exception as error:  # The Hub's client lets its HTTP library's errors through.
            cached = hub.try_to_load_from_cache(self._name, "config.json", revision=self._revision)
            if isinstance(cached, str):
                return Path(cached)
            raise self._refusal(error) from None
        return None

    def _refusal(self, error: Exception) -> InputError:
        match error:
            case errors.GatedRepoError():
                cause = "is gated; accept its licence on huggingface.co and set HF_TOKEN"
            case errors.RevisionNotFoundError():
                cause = f"has no revision {self._revision!r}; check --revision"
            case errors.RepositoryNotFoundError() | errors.HFValidationError():
                cause = "is neither a folder nor a model on the Hub; check it, or set HF_TOKEN"
            case errors.RemoteEntryNotFoundError():
                cause = "has no config.json; name a model in the transformers format"
            case errors.HfHubHTTPError():
                cause = (
                    f"is not a folder, and the Hub answered {error.response.status_code}; "
                    "check the id and HF_TOKEN, or give a local folder or config.json"
                )
            case _:
                cause = "is not a folder, and the Hub cannot be reached; give a local folder"
        return InputError(f"{self._name!r} {cause}")

    def config(self) -> Path:
        try:
            return self._download("config.json")
        except Exception as error:
            raise self._refusal(error) from None

    def optional_file(self, filename: str) -> Path | None:
        try:
            return self._download(filename)
        except errors.EntryNotFoundError:
            return None
        except Exception as error:
            raise InputError(f"cannot fetch {filename} of {self._name!r}: {error}") from None

    def tensors(self) -> Iterator[Tensor]:
        """Raises ``OSError`` if the headers cannot be read."""
        try:
            with disable_progress_bars():
                metadata = hub.get_safetensors_metadata(self._name, revision=self._revision)
        except errors.NotASafetensorsRepoError:
            return
        except Exception as error:
            raise OSError(f"the Hub gave no safetensors headers ({type(error).__name__})") from None
        for file in metadata.files_metadata.values():
            for name, tensor in file.tensors.items():
                start, end = tensor.data_offsets
                yield Tensor(name, tensor.dtype, tuple(tensor.shape), end - start)

    def _download(self, filename: str) -> Path:
        with disable_progress_bars():
            return Path(hub.hf_hub_download(self._name, filename, revision=self._revision))
