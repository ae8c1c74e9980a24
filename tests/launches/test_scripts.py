"""Scripts are read as bash runs them. bash runs these, with a function in the server's place."""

import shutil
import subprocess

import pytest

from kvbudget import InputError
from kvbudget.launches import Server, read_launches

SERVE = "vllm serve m --max-num-seqs ${N:-2}"
SCRIPTS = {
    "a sourced file": f"source ./prod.env\n{SERVE}",
    "one beside the script": f'. "$(dirname "$0")/prod.env"\n{SERVE}',
    "a function that is not called": f"N=3\nfew() {{ N=1; }}\nmany() {{\n N=4\n}}\nfew\n{SERVE}",
    "the keyword": f"function few {{\n N=1\n}}\nfunction many() {{ N=4; }}\nfew\n{SERVE}",
    "a brace on its own line": f"few()\n{{\n N=1\n {{ M=1; }}\n N=5\n}}\nfew\n{SERVE}",
    "a local": f"N=3\nfew() {{ local N=1; }}\nfew\n{SERVE}",
    "arguments": f'start() {{\n {SERVE} "$@"\n}}\nstart --max-model-len 9 --seed 1',
    "shift": f'start() {{ N=$1; shift; {SERVE} "$@"; }}\nstart 7 --max-model-len 9',
    "a call in a branch": f"start() {{ N=6; {SERVE}; }}\nif true; then start; fi",
    "a variable for one call": f"start() {{ {SERVE}; }}\nVLLM_X=1 N=4 start",
    "exporting all": f"set -a\nVLLM_X=1\nset +a\nVLLM_Y=1\n{SERVE}",
    "exporting a file": f"set -o allexport; source prod.env; set +o allexport\n{SERVE}",
    "an empty array": 'MORE=()\nMORE+=(--seed 1)\nvllm serve m "${MORE[@]}"',
}
STAND_IN = 'vllm() { shift; printf "%s\\n" "$@"; env | grep ^VLLM_; }; export -f vllm; bash ./s.sh'


@pytest.fixture
def read(tmp_path):
    (tmp_path / "prod.env").write_text("N=8\nVLLM_X=2\n")

    def launches(text, name="s.sh"):
        (tmp_path / name).write_text(text)
        return read_launches(tmp_path / name)

    return launches


@pytest.mark.skipif(not shutil.which("bash"), reason="needs bash")
@pytest.mark.parametrize("text", SCRIPTS.values(), ids=SCRIPTS)
def test_the_server_gets_what_bash_gives_it(read, tmp_path, text):
    [launch] = read(text)
    command = [shutil.which("bash"), "-c", STAND_IN]
    ran = subprocess.run(command, cwd=tmp_path, env={}, capture_output=True, text=True)
    variables = [f"{name}={value}" for name, value in launch.variables.items() if "VLLM" in name]
    assert [*launch.words, *variables] == ran.stdout.splitlines()


@pytest.mark.parametrize(
    "opening", ['N=2\nread -p "how many? " N', "few() { N=1; }\nif test -e x; then few; fi"]
)
def test_what_only_a_run_would_tell_is_named(read, opening):
    [launch] = read(f"{opening}\n{SERVE}")
    with pytest.raises(InputError, match=r"\$N"):
        Server(launch, "l4").plan()


def test_a_function_that_the_script_may_be_asked_for_is_read(read):
    [launch] = read(f'start() {{ N=6; {SERVE}; }}\n"$@"')
    assert launch.words[-1] == "6"


def test_a_sourced_file_that_is_missing_is_noted(read):
    [launch] = read(f"source venv/bin/activate\nsource /nowhere/site.env\n{SERVE}")
    assert launch.notes == ("The variables of site.env are left out, as it is not here.",)


@pytest.mark.parametrize(
    "text", ["f() { f; }; f", "source s.sh", "a() { b; b; b; b; }; b() { a; a; a; a; }; a"]
)
def test_endless_calls_are_refused(read, text):
    with pytest.raises(InputError, match="limits"):
        read(text)


def test_a_dockerfile_is_not_taken_for_a_script(read):
    with pytest.raises(InputError, match="Dockerfile"):
        read(f"# syntax\nARG A\nFROM vllm/vllm-openai:v0.10.0\nCMD {SERVE}", "Dockerfile")
