"""The --env search, on shell commands, which start quickly."""

import pytest

from kvbudget import GiB, MiB

SHORT = "echo 'No available memory for the cache blocks'; exit 1"
FULL = "echo 'CUDA out of memory'; exit 1"


@pytest.fixture
def search(cli):
    def run(shell, *options, device="fake:24GiB"):
        arguments = ("--json", "--env", "N", "--device", device, *options)
        return cli("fit", *arguments, "--", "sh", "-c", shell)

    return run


@pytest.mark.parametrize("need", [17 * MiB, 4 * GiB, 7 * GiB + 1, 24 * GiB])
def test_the_least_value_is_found_to_within_a_step_in_14_runs(search, need):
    result = search(f"[ $N -ge {need} ] || {{ {SHORT}; }}")
    assert result.code == 0
    assert result.json["failed_at"] < need <= result.json["least"] < need + 16 * MiB
    assert result.json["runs"] <= 14
    assert result.err.count("\nrun ") == result.json["runs"] - 1


@pytest.mark.parametrize(("need", "most"), [(1, 2), (4, 20), (14, 19)])
def test_a_top_value_that_fills_the_device_is_lowered(search, need, most):
    shell = f"[ $N -ge {need * GiB} ] || {{ {SHORT}; }}; [ $N -le {most * GiB} ] || {{ {FULL}; }}"
    assert search(shell).json["least"] == need * GiB


def test_a_given_top_that_fails_is_a_sound_no(search):
    result = search(FULL, "--high", "8GiB")
    assert (result.code, result.json["status"], result.json["runs"]) == (1, "too_little", 1)


def test_other_units_need_no_device(cli):
    shell = "[ $N -ge 1000 ] || { echo 'too (few) tokens'; exit 1; }"
    bounds = ("--low", 16, "--high", 4096, "--step", 16, "--oom-message", "too (few)")
    result = cli("fit", "--env", "N ", *bounds, "--", "sh", "-c", shell)
    assert result.code == 0
    assert "N=1008\n" in result.out
    assert "No marker" in result.out


def test_fractions_are_passed_as_written(search):
    shell = f"case $N in 0.[0-2]?|0.3[0-6]) {SHORT};; 0.[3-9]?) ;; *) exit 9;; esac"
    assert search(shell, "--low", "0.05", "--high", "0.95", "--step", "0.01").json["least"] == 0.37


def test_a_command_that_ignores_the_variable_is_told_apart(search):
    result = search("true")
    assert (result.code, result.json["least"], result.json["runs"]) == (2, None, 2)
    assert "ignores N" in result.json["reason"]


def test_an_unrelated_failure_stops_the_search_with_its_output(search):
    result = search(f"[ $N -gt {GiB} ] || {{ {SHORT}; }}; [ $N -gt {8 * GiB} ] || ls /no/such")
    found = result.json
    assert (result.code, found["status"], found["least"]) == (2, "inconclusive", None)
    assert "/no/such" in found["output"]
    assert found["failed_at"] <= GiB < 8 * GiB < found["passed_at"]


def test_a_chance_failure_far_above_the_answer_is_not_believed(search, tmp_path):
    first_time_near_6_gib = f"[ $N -gt {5 * GiB} -a $N -lt {7 * GiB} ] && mkdir {tmp_path}/once"
    result = search(f"if [ $N -lt {4 * GiB} ] || {{ {first_time_near_6_gib}; }}; then {SHORT}; fi")
    assert (result.code, result.json["status"], result.json["least"]) == (2, "flaky", None)


def test_a_value_that_is_too_small_may_be_reported_as_exhaustion(search):
    assert search(f"[ $N -ge {20 * GiB} ] || {{ {FULL}; }}").json["least"] == 20 * GiB


def test_a_flaky_command_fails_the_confirming_run(search, tmp_path):
    seen_before = f"! mkdir {tmp_path}/$N"
    result = search(f"if [ $N -lt {4 * GiB} ] || {seen_before}; then {SHORT}; fi")
    assert (result.code, result.json["status"], result.json["least"]) == (2, "flaky", None)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--env", "N=1"], "name alone"),
        (["--env", "$N"], "name alone"),
        (["--env", "N", "--low", "16", "--high", "4096"], "plain numbers"),
        (["--env", "N", "--high", "4096"], "plain numbers"),
        (["--env", "N", "--high", "0.9"], "give all of"),
        (["--env", "N", "--low", "1", "--high", "9", "--step", "0"], "above zero"),
        (["--env", "N", "--high", "lots"], "not a size"),
        (["--low", "1GiB"], "add --env"),
        (["--timeout", "nan"], "above zero"),
        (["--oom-message", " "], "empty"),
    ],
)
def test_bad_options_get_one_line(cli, options, cause):
    result = cli("fit", "--device", "fake:1GiB", *options, "--", "true")
    assert (result.code, result.out, result.err.count("\n")) == (2, "", 1)
    assert cause in result.err
