"""Reading a model's configs and safetensors headers from the Hugging Face Hub."""

from collections.abc import Iterator
from pathlib import Path

from huggingface_hub import errors, get_safetensors_metadata, hf_hub_download
from huggingface_hub.utils.tqdm import disable_progress_bars

from kvbudget._errors import InputError
from kvbudget.planning._models.checkpoint import Tensor


class Repository:
    def __init__(self, name: str, revision: str | None) -> None:
        self._name = name
        self._revision = revision

    def config(self) -> Path:
        try:
            return self._download("config.json")
        except errors.GatedRepoError:
            cause = "is gated; accept its licence on huggingface.co and set HF_TOKEN"
        except errors.RevisionNotFoundError:
            cause = f"has no revision {self._revision!r}; check --revision"
        except (errors.RepositoryNotFoundError, errors.HFValidationError):
            cause = "is neither a folder nor a model on the Hub; check it, or set HF_TOKEN"
        except errors.RemoteEntryNotFoundError:
            cause = "has no config.json; name a model in the transformers format"
        except Exception as error:  # The Hub's client lets its HTTP library's errors through.
            answer = getattr(error.__cause__ or error, "response", None)
            failure = f"answered {answer.status_code}" if answer else "cannot be reached"
            cause = f"is not a folder, and the Hub {failure}; give a local folder or config.json"
        raise InputError(f"{self._name!r} {cause}")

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
                metadata = get_safetensors_metadata(self._name, revision=self._revision)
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
            return Path(hf_hub_download(self._name, filename, revision=self._revision))
