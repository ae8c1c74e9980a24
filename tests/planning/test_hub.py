"""Hub ids, against a local stand-in for the Hub, and against the Hub where it is reachable."""

import json
import os
import shutil
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from kvbudget import InputError
from kvbudget.planning import plan
from tests.planning.models import QWEN3_8B


class RefusingHub(BaseHTTPRequestHandler):
    def do_HEAD(self):
        gated = self.path.startswith("/owner/gated/")
        self.send_response(403 if gated else 404)
        self.send_header("X-Error-Code", "GatedRepo" if gated else "RepoNotFound")
        self.send_header("Content-Length", "0")
        self.end_headers()

    do_GET = do_HEAD

    def log_message(self, *_):
        pass


@pytest.fixture
def hub():
    with ThreadingHTTPServer(("127.0.0.1", 0), RefusingHub) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def planned(hub, tmp_path, name):
    """The Hub's client reads its address on import, hence the child process."""
    environment = {key: value for key, value in os.environ.items() if not key.startswith("HF_")}
    environment |= {
        "HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}",
        "HF_HOME": str(tmp_path),
        "no_proxy": "127.0.0.1",
    }
    command = [sys.executable, "-m", "kvbudget", "plan", name, "--device", "h200"]
    return subprocess.run(
        command, env=environment, cwd=tmp_path, capture_output=True, text=True, timeout=20
    )


def refusal(hub, tmp_path, name):
    result = planned(hub, tmp_path, name)
    assert (result.returncode, result.stderr.count("\n")) == (2, 1), result.stderr
    return result.stderr


def test_a_gated_model_is_refused(hub, tmp_path):
    assert "is gated" in refusal(hub, tmp_path, "owner/gated")


def test_a_folder_named_after_the_owner_does_not_hide_the_hub(hub, tmp_path):
    (tmp_path / "owner").mkdir()
    assert "is gated" in refusal(hub, tmp_path, "owner/gated")


def test_a_missing_model_is_refused(hub, tmp_path):
    assert "neither a folder nor a model" in refusal(hub, tmp_path, "owner/missing")


def test_no_network_is_refused(hub, tmp_path):
    hub.shutdown()
    hub.server_close()
    assert "cannot be reached" in refusal(hub, tmp_path, "owner/model")


def test_without_a_network_a_cached_model_is_planned_with_a_warning(hub, tmp_path):
    hub.shutdown()
    hub.server_close()
    cached, commit = tmp_path / "hub" / "models--owner--model", "a" * 40
    shutil.copytree(QWEN3_8B, cached / "snapshots" / commit)
    (cached / "refs").mkdir()
    (cached / "refs" / "main").write_text(commit)
    result = planned(hub, tmp_path, "owner/model")
    assert result.returncode == 0
    assert "cached files were read" in result.stderr


@pytest.mark.hub
def test_a_hub_model_is_sized_from_its_headers():
    try:
        found = plan("openai-community/gpt2", "l4")
    except InputError as error:
        pytest.skip(str(error))
    assert "safetensors headers" in json.dumps(found.notes)
    # GPT-2 has 124,439,808 parameters. They are saved in float32, beside masks that are not loaded.
    assert found.memory.weights.bytes == pytest.approx(2 * 124_439_808, rel=0.001)
