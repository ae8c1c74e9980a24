"""A Hub repository's config, tokenizer and processor files."""

import re
from functools import partial
from pathlib import Path

import huggingface_hub as hub
from huggingface_hub import errors

from kvbudget._errors import InputError
from kvbudget._units import MiB, format_size
from kvbudget.models._hub import Repository

_WANTED = re.compile(
    r"(\d_\w+/)?[\w.-]*(config|params|tokenizer|tokens|vocab|merges|tekken|template|modules"
    r"|description|normalizer)[\w.-]*\.(json|txt|jinja)|[\w.-]+\.(model(\.v\w+)?|tiktoken|spm)"
)
_CODE = re.compile(r"\w+\.py")
# For a mirror that serves files without listing them.
_USUAL = """
    config.json params.json generation_config.json hf_quant_config.json quantize_config.json
    quant_model_description.json tokenizer.json tokenizer_config.json tokenizer.model vocab.json
    vocab.txt merges.txt special_tokens_map.json tekken.json preprocessor_config.json
    processor_config.json video_preprocessor_config.json chat_template.jinja modules.json
    sentence_bert_config.json 1_Pooling/config.json
"""
# The largest tokenizers have about 35 MiB. A larger file of such a name holds weights.
_LARGEST_FILE_BYTES = 128 * MiB


class SmallFiles(Repository):
    def download(self, *, with_code: bool) -> dict[str, Path]:
        """Give each file's place in the Hub's own cache."""
        [listed] = self._ask("its list of files", [self._list])
        names = [
            name
            for name in listed or _USUAL.split()
            if _WANTED.fullmatch(name) or (with_code and _CODE.fullmatch(name))
        ]
        sizes = dict(filter(None, self._ask("its files", [partial(self._size, n) for n in names])))
        if not sizes.keys() & {"config.json", "params.json", "tokenizer_config.json"}:
            raise InputError(
                f"{self._name!r} has no config.json; name a model in the transformers format"
            )
        return {name: self._download(name, size) for name, size in sizes.items()}

    def _list(self) -> list[str]:
        try:
            return self._api.list_repo_files(self._name, revision=self._revision)
        except errors.HfHubHTTPError as error:
            if getattr(error.response, "status_code", None) != 404:
                raise
            return []

    def _size(self, name: str) -> tuple[str, int]:
        url = hub.hf_hub_url(self._name, name, revision=self._revision)
        return name, hub.get_hf_file_metadata(url).size or 0

    def _download(self, name: str, size: int) -> Path:
        """A tokenizer may take longer than the time that a question is given."""
        if size > _LARGEST_FILE_BYTES:
            raise InputError(
                f"{name} of {self._name!r} is over {format_size(_LARGEST_FILE_BYTES)}; give a "
                "folder with the files that the engine needs"
            )
        try:
            return Path(hub.hf_hub_download(self._name, name, revision=self._revision))
        except Exception as error:  # The Hub's client lets its HTTP library's errors through.
            raise self._refusal(name, error) from None
