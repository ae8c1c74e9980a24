"""Hub ids, against a local stand-in for the Hub, and against the Hub where it is reachable."""

import json
import re
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

import pytest
from huggingface_hub import constants, file_download

from kvbudget import InputError
from kvbudget.planning import plan
from tests.planning import repositories as repos
from tests.planning.models import QWEN3_8B

MODELOPT = {"producer": {"name": "modelopt"}, "quantization": {"quant_algo": "FP8"}}
COMMIT = "a" * 40


class Handler(BaseHTTPRequestHandler):
    """``server.failures`` maps a file to its next answers: a status, "drop" or "hang"."""

    def do_GET(self):
        path = urlsplit(self.path).path
        name = "listing" if path.startswith("/api/") else path.rpartition("/")[2]
        self.server.asked.append(name)
        files, failure = self.server.files, next(self.server.failures.get(name, iter(())), None)
        if failure == "hang":
            self.server.ended.wait()
        elif failure == "drop":
            self.close_connection = True
        elif failure:
            self.answer(failure)
        elif "/gated" in path:
            self.answer(403, error="GatedRepo")
        elif "/owner/model" not in path:
            self.answer(404, error="RepoNotFound")
        elif name == "listing":
            listed = [{"type": "file", "path": each, "size": 1, "oid": COMMIT} for each in files]
            self.answer(200, repos.as_json(listed))
        elif name not in files:
            self.answer(404, error="EntryNotFound")
        elif wanted := re.match(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
            self.answer(206, files[name][int(wanted[1]) : int(wanted[2]) + 1])
        else:
            self.answer(200, files[name])

    do_HEAD = do_GET

    def answer(self, status, body=b"", error=None):
        self.send_response(status)
        if error:
            self.send_header("X-Error-Code", error)
        self.send_header("X-Repo-Commit", COMMIT)
        self.send_header("ETag", f"{abs(hash(body)):040x}")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.files, server.failures, server.asked = dict(repos.BASE), {}, []
        server.ended = threading.Event()
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        address = f"http://127.0.0.1:{server.server_port}"
        template = address + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "ENDPOINT", address)
        for module in constants, file_download:  # Clients below 1.0 keep a copy in the second.
            monkeypatch.setattr(module, "HUGGINGFACE_CO_URL_TEMPLATE", template, raising=False)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr("kvbudget.models._hub._PAUSES_SECONDS", (0, 0))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.chdir(tmp_path)
        yield server
        server.ended.set()
        server.shutdown()


def disconnect(hub):
    hub.shutdown()
    hub.server_close()


@pytest.mark.parametrize("name", repos.REPOSITORIES)
def test_the_hub_and_a_folder_give_the_same_plan(hub, tmp_path, name):
    hub.files, _ = repos.REPOSITORIES[name]
    assert plan("owner/model", "l4") == plan(repos.write(tmp_path, hub.files), "l4")


@pytest.mark.parametrize("failure", [403, 429, 500, 503, "drop"])
@pytest.mark.parametrize("name", ["hf_quant_config.json", "model.safetensors.index.json"])
def test_only_a_404_means_that_a_file_is_absent(hub, name, failure):
    hub.failures[name] = iter([failure] * 100)
    with pytest.raises(InputError, match=f"the Hub (answered {failure}|gave no answer) for {name}"):
        plan("owner/model", "l4")
    assert hub.asked.count(name) == (1 if failure in (403, "drop") else 3)


def test_headers_that_cannot_be_fetched_are_not_replaced_by_a_count(hub):
    hub.files, _ = repos.REPOSITORIES["indexed"]
    hub.failures["model-00002-of-00002.safetensors"] = iter([502] * 100)
    with pytest.raises(InputError, match="answered 502"):
        plan("owner/model", "l4")


def test_a_passing_failure_is_retried(hub):
    hub.files["hf_quant_config.json"] = repos.as_json(MODELOPT)
    hub.failures["hf_quant_config.json"] = iter([429, 503])
    assert "modelopt FP8" in str(plan("owner/model", "l4").notes)


@pytest.mark.timeout(60)
def test_a_hub_that_stops_answering_is_refused(hub, monkeypatch):
    monkeypatch.setattr("kvbudget.models._hub._SILENCE_SECONDS", 2)
    hub.failures["hf_quant_config.json"] = iter(["hang"])
    with pytest.raises(InputError, match="gave no answer"):
        plan("owner/model", "l4")


def test_a_folder_named_after_the_owner_does_not_hide_the_hub(hub, tmp_path):
    (tmp_path / "owner").mkdir()
    with pytest.raises(InputError, match="is gated"):
        plan("owner/gated", "l4")


def test_a_missing_model_is_refused(hub):
    with pytest.raises(InputError, match="neither a folder nor a model"):
        plan("owner/missing", "l4")


def test_no_network_is_refused(hub):
    disconnect(hub)
    with pytest.raises(InputError, match="cannot be reached"):
        plan("owner/model", "l4")


def test_without_a_network_a_cached_model_is_planned_with_a_warning(hub, tmp_path):
    disconnect(hub)
    cached = tmp_path / "cache" / "models--owner--model"
    shutil.copytree(QWEN3_8B, cached / "snapshots" / COMMIT)
    (cached / "refs").mkdir()
    (cached / "refs" / "main").write_text(COMMIT)
    assert "cached files were read" in plan("owner/model", "h200").warnings[0]


@pytest.mark.hub
def test_a_hub_model_is_sized_from_its_headers():
    try:
        found = plan("openai-community/gpt2", "l4")
    except InputError as error:
        pytest.skip(str(error))
    assert "safetensors headers" in json.dumps(found.notes)
    # GPT-2 has 124,439,808 parameters. They are saved in float32, beside masks that are not loaded.
    assert found.stages[0].parameter_bytes == pytest.approx(2 * 124_439_808, rel=0.001)
