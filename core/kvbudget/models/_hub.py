"""Reading a model's configs and safetensors headers from the Hugging Face Hub."""

import logging
import queue
import threading
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import huggingface_hub as hub
from huggingface_hub import errors
from huggingface_hub.utils.tqdm import (
    are_progress_bars_disabled,
    disable_progress_bars,
    enable_progress_bars,
)

from kvbudget._errors import InputError
from kvbudget.models._checkpoint import Tensor
from kvbudget.models._sources import DamagedCheckpointError

_PAUSES_SECONDS = (0.25, 0.5, 1.0)
_SILENCE_SECONDS = 12
_CONNECTIONS = 8


class HubUnreachableError(InputError):
    """The Hub gave no answer at all."""


class Repository:
    """Only a 404 means that a file is absent. Any other failure is a refusal."""

    def __init__(self, name: str, revision: str | None) -> None:
        self._name = name
        self._revision = revision
        self._api = hub.HfApi()
        self._answered = False

    def has(self, name: str) -> bool:
        def look() -> object:
            url = hub.hf_hub_url(self._name, name, revision=self._revision)
            return hub.get_hf_file_metadata(url, timeout=_SILENCE_SECONDS)

        return self._ask(name, [look]) != [None]

    def fetch(self, name: str) -> Path:
        download = partial(hub.hf_hub_download, self._name, name, revision=self._revision)
        [path] = self._ask(name, [download])
        if path is None:
            raise InputError(
                f"{self._name!r} has no {name}; name a model in the transformers format"
            )
        return Path(path)

    def safetensors(self) -> list[str]:
        def list_files() -> list[str]:
            try:
                return self._api.list_repo_files(self._name, revision=self._revision)
            except errors.HfHubHTTPError as error:
                if _status(error) != 404:
                    raise
                return []  # A mirror may serve files without listing them.

        [names] = self._ask("its list of files", [list_files])
        return sorted(name for name in names if name.endswith(".safetensors") and "/" not in name)

    def tensors(self, names: list[str]) -> list[Tensor]:
        read = partial(self._api.parse_safetensors_file_metadata, revision=self._revision)
        headers = self._ask("its weights' headers", [partial(read, self._name, n) for n in names])
        if None in headers:
            raise DamagedCheckpointError
        return [
            Tensor(name, each.dtype, tuple(each.shape), each.data_offsets[1] - each.data_offsets[0])
            for header in headers
            for name, each in header.tensors.items()
        ]

    def cached_folder(self) -> Path | None:
        for name in ("config.json", "params.json"):
            cached = hub.try_to_load_from_cache(self._name, name, revision=self._revision)
            if isinstance(cached, str):
                return Path(cached).parent
        return None

    def _ask(self, subject: str, requests: Sequence[Callable[[], Any]]) -> list[Any]:
        """Give each request's answer, in any order, or None for a file that is not there."""
        try:
            answers = _within_time(requests)
        except errors.SafetensorsParsingError:
            raise DamagedCheckpointError from None
        except Exception as error:  # The Hub's client lets its HTTP library's errors through.
            raise self._refusal(subject, error) from None
        self._answered = True
        return answers

    def _refusal(self, subject: str, error: Exception) -> InputError:
        kind = InputError
        match error:
            case errors.GatedRepoError():
                cause = "is gated; accept its licence on huggingface.co and set HF_TOKEN"
            case errors.RevisionNotFoundError():
                cause = f"has no revision {self._revision!r}; check --revision"
            case errors.RepositoryNotFoundError() | errors.HFValidationError():
                cause = "is neither a folder nor a model on the Hub; check it, or set HF_TOKEN"
            case _ if status := _status(error):
                fix = "try again later" if _is_passing(status) else "check the id and HF_TOKEN"
                cause = (
                    f"is not a folder, and the Hub answered {status} for {subject}; {fix}, or "
                    "give a local folder"
                )
            case _ if self._answered:
                cause = f"cannot be read: the Hub gave no answer for {subject}; try again later"
            case _:
                kind = HubUnreachableError
                cause = "is not a folder, and the Hub cannot be reached; give a local folder"
        return kind(f"{self._name!r} {cause}")


def _status(error: BaseException | None) -> int | None:
    """A download reports the Hub's answer as the cause of an error about the local cache."""
    while error is not None:
        if status := getattr(getattr(error, "response", None), "status_code", None):
            return int(status)
        error = error.__cause__
    return None


def _is_passing(status: int | None) -> bool:
    return status is not None and (status == 429 or status >= 500)


def _with_retries(request: Callable[[], Any]) -> Any:
    pauses = list(_PAUSES_SECONDS)
    while True:
        try:
            return request()
        except (errors.RepositoryNotFoundError, errors.RevisionNotFoundError):
            raise
        except Exception as error:
            if _status(error) == 404:
                return None
            if not (pauses and _is_passing(_status(error))):
                raise
        time.sleep(pauses.pop(0))


def _within_time(requests: Sequence[Callable[[], Any]]) -> list[Any]:
    """The client has waits and retries that no argument limits, so it runs in daemon threads."""
    outcomes: queue.SimpleQueue[Any] = queue.SimpleQueue()
    waiting = list(requests)

    def serve() -> None:
        while waiting:
            try:
                request = waiting.pop()
            except IndexError:
                return
            try:
                outcomes.put(_with_retries(request))
            except Exception as error:
                outcomes.put(error)

    log = logging.getLogger("huggingface_hub")
    level, had_bars = log.level, not are_progress_bars_disabled()
    log.setLevel(logging.ERROR)  # It logs each of its own retries.
    if had_bars:
        disable_progress_bars()
    try:
        for _ in requests[:_CONNECTIONS]:
            threading.Thread(target=serve, daemon=True).start()
        answers = []
        for _ in requests:
            answers.append(outcome := outcomes.get(timeout=_SILENCE_SECONDS))
            if isinstance(outcome, Exception):
                raise outcome
        return answers
    finally:
        waiting.clear()
        log.setLevel(level)
        if had_bars:
            enable_progress_bars()
