"""A dry run's process, verdicts and files, with a toy engine."""

import json
import pickle
import socket
import sys
import venv

import pytest

from kvbudget import GiB, InputError, Profile, UnsupportedError
from kvbudget.planning import Plan, dry_run
from kvbudget.planning.emulated import Session
from tests.dry_run import toy
from tests.planning import repositories as repos
from tests.planning.models import QWEN3_8B
from tests.planning.test_hub import hub  # noqa: F401

pytest.importorskip("torch")

SETTINGS = {"MAX_TOKENS": "5", "STREAM_TOKEN_THRESHOLD": "256", "DISABLE_COMPILE_CACHE": "1"}
VARIABLES = {"HF_TOKEN": "hush", "TRITON_CACHE_DIR": "/elsewhere", **SETTINGS}


@pytest.fixture(scope="module")
def run(own_cache):
    with Session() as session:

        def start(*args, **options):
            options = {"python": sys.executable, "environment": VARIABLES} | options
            return dry_run(QWEN3_8B, "l4", engine=toy.ENGINE, args=args, session=session, **options)

        yield start


def printed(run, code):
    lines = []
    assert run("--eval", code, log=lines.append).fits
    return lines[-1]


def test_a_start_gives_the_allocators_figures_and_each_phase(run):
    phases = []
    plan = run(progress=phases.append)
    memory = plan.memory
    assert isinstance(plan, Plan)
    assert phases == ["import", "weights", "profile"]
    assert (memory.weights.bytes, memory.activations.bytes) == (toy.WEIGHTS, toy.ACTIVATIONS)
    assert (memory.weights.basis, memory.context.basis) == ("emulated", "estimated")
    parts = "context", "weights", "activations", "non_torch", "graphs", "kv_cache", "headroom"
    assert sum(getattr(memory, part).bytes for part in parts) == memory.total.bytes


def test_a_logged_line_comes_without_its_return(run):
    """vLLM ends each inner line of a message so, and the command shows what follows a return."""
    assert printed(run, r"print('a row of a table', end='\r\n')") == "a row of a table"


def test_one_run_leaves_nothing_to_the_next(run):
    assert run() == run()


@pytest.mark.parametrize(
    ("action", "problem"), [("--refuse", "Toy takes no such model."), ("--overflow", "out of mem")]
)
def test_a_refusal_is_a_verdict_with_its_message_and_phase(run, action, problem):
    verdict = run(action)
    assert (verdict.fits, verdict.phase) == (False, "profile")
    assert problem in verdict.problem


@pytest.mark.parametrize(
    ("action", "reason"),
    [("--widen", "toy::widen"), ("--slip", "IndexError in tests.dry_run"), ("--crash", "SIGKILL")],
)
def test_any_other_failure_is_no_verdict(run, action, reason):
    with pytest.raises(UnsupportedError, match=f"profile phase.*{reason}"):
        run(action)


def test_an_assumed_value_is_listed_and_widens_the_range(run):
    plain, assuming = run(), run("--read")
    [added] = set(assuming.assumptions) - set(plain.assumptions)
    assert "toy.py" in added.text
    assert assuming.memory.kv_cache.bytes == plain.memory.kv_cache.bytes
    assert assuming.memory.kv_cache.low == plain.memory.kv_cache.low - added.above_bytes
    assert added.above_bytes > 0


def test_it_saves_a_profile_and_a_snapshot(run, tmp_path):
    from torch.cuda import _memory_viz

    run(save=tmp_path / "profile.json", snapshot=tmp_path / "history.pickle")
    assert Profile.load(tmp_path / "profile.json").weights_bytes == toy.WEIGHTS
    history = pickle.loads((tmp_path / "history.pickle").read_bytes())
    sizes = [each["size"] for each in history["device_traces"][0] if each["action"] == "alloc"]
    assert sizes == [toy.WEIGHTS, toy.ACTIVATIONS]
    assert "total_allocated: 4.0GiB" in _memory_viz.segsum(history)
    run(save=tmp_path / "profile.json", snapshot=tmp_path / "history.pickle")


@pytest.mark.parametrize("option", ["save", "snapshot"])
def test_it_replaces_no_file_of_another_kind(run, tmp_path, option):
    (path := tmp_path / "notes").write_text("mine")
    with pytest.raises(InputError):
        run(**{option: path})
    assert path.read_text() == "mine"


def test_a_refusal_says_that_nothing_was_saved(run, tmp_path):
    assert "No profile was saved" in run("--refuse", save=tmp_path / "profile.json").warnings[0]
    assert list(tmp_path.iterdir()) == []


def test_the_engine_gets_no_secret_and_no_folder_of_the_users(run):
    seen = json.loads(printed(run, "import json, os; print(json.dumps(dict(os.environ)))"))
    assert seen.keys() & VARIABLES == SETTINGS.keys()
    assert "/kvbudget-" in seen["HOME"]


def test_the_engine_is_confined(run, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as peer:
        dial = f"import socket; socket.create_connection({peer.getsockname()})"
        for code in dial, f"open({str(tmp_path / 'stray')!r}, 'w')":
            with pytest.raises(UnsupportedError, match="a dry run"):
                run("--eval", code)
        peer.setblocking(False)
        with pytest.raises(BlockingIOError):
            peer.accept()
    assert list(tmp_path.iterdir()) == []


def test_the_engine_sees_a_servers_memory_and_takes_none_of_ours(run):
    code = (
        "import psutil, torch; kept = torch.zeros(64 << 30, dtype=torch.uint8, pin_memory=True);"
        "print(psutil.Process().memory_info().rss)"
    )
    assert int(printed(run, code)) < 2 * GiB


def test_a_fork_adds_a_rule_for_its_operator(run, tmp_path):
    (rules := tmp_path / "rules.py").write_text(
        "from kvbudget_fake import register_rule\n"
        "register_rule('toy::widen')(lambda x, times: x.new_empty(times * len(x)))\n"
    )
    assert run("--widen", rules=[rules]).memory.activations.bytes == 2 * toy.WEIGHTS


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        ([QWEN3_8B, "--device", "mi300x"], "ROCm"),
        ([QWEN3_8B, "--device", "l4", "--engine", "vllm-0.10.2"], "too old"),
        ([QWEN3_8B, "--device", "l4", "--engine", "tgi-3.0"], "unknown engine"),
        ([QWEN3_8B, "--device", "l4", "--python", "/no/python"], "is not a Python"),
        ([QWEN3_8B, "--device", "l4", "--rules", "/no/rules.py"], "--rules"),
        ([QWEN3_8B, "--device", "l4", "--requests", "8"], "kvbudget plan"),
        ([QWEN3_8B, "--device", "l4,h200", "--save", "p.json"], "one device"),
        (["/no/model", "--device", "l4", "--engine", "vllm-0.19.0"], "does not exist"),
        (["--remove-engine", "../.."], "is not kept"),
    ],
)
def test_bad_input_is_refused_before_anything_is_built(cli, own_cache, arguments, reason):
    result = cli("dry-run", *arguments)
    assert (result.code, result.out) == (2, "")
    assert reason in result.err
    assert not (own_cache / "engines").exists()


def test_a_python_with_no_packages_is_said_to_lack_the_engine(cli, own_cache, tmp_path):
    venv.create(tmp_path)
    result = cli("dry-run", QWEN3_8B, "--device", "l4", "--python", tmp_path)
    assert result.code == 2
    assert "vllm is not installed for" in result.err


def test_a_hub_id_gives_small_files_and_headers_but_no_weights_or_code(run, hub):  # noqa: F811
    weights = repos.header(repos.OWN) + bytes(repos.saved_bytes(repos.OWN))
    small = {"tokenizer.json": b"{}", "preprocessor_config.json": b"{}"}
    hub.files |= small | {"model.safetensors": weights, "model.bin": weights, "modeling.py": b"0"}

    def fetched(**options):
        lines = []
        run("--files", "owner/model", log=lines.append, **options)
        return json.loads(lines[-1].removeprefix("files"))

    files = fetched()
    assert files.keys() == {"config.json", "model.safetensors", *small}
    assert files["model.safetensors"] < 1024
    assert not {"model.bin", "modeling.py"} & set(hub.asked)
    assert fetched(run_model_code=True).keys() - files.keys() == {"modeling.py"}
