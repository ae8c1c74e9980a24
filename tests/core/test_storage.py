import json
import os
import pickle
import stat
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import kvbudget
from kvbudget import Budget, GiB, InputError, MiB, Profile
from kvbudget_fake import FakeDevice
from tests.core.instances import start

SAVED = Path(__file__).with_name("saved")
ERRORS = [
    each
    for each in vars(kvbudget).values()
    if isinstance(each, type) and issubclass(each, Exception)
]


@pytest.fixture(params=[Profile, Budget])
def record(request):
    measured = start(FakeDevice(total_bytes=24 * GiB), weights=GiB, spike=GiB, raw=MiB)
    if request.param is Profile:
        return measured
    return kvbudget.kv_budget(measured, 0.9, reserves={"graphs": MiB})


def test_a_record_survives_pickle_and_a_file(record, tmp_path):
    record.save(tmp_path / "saved.json")
    assert type(record).load(tmp_path / "saved.json") == record
    assert pickle.loads(pickle.dumps(record)) == record
    assert [path.name for path in tmp_path.iterdir()] == ["saved.json"]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_again_on_windows_loads(record, tmp_path, encoding):
    (tmp_path / "saved.json").write_text(record.to_json(), encoding=encoding, newline="\r\n")
    assert type(record).load(tmp_path / "saved.json") == record


def test_a_file_with_sorted_keys_and_decimal_points_loads(record):
    rewritten = json.dumps(json.loads(record.to_json(), parse_int=float), sort_keys=True)
    assert type(record).from_json(rewritten) == record


def test_format_1_still_opens():
    measured = Profile.load(SAVED / "profile-format-1.json")
    assert (measured.weights_bytes, measured.transient_bytes) == (512 * MiB, GiB)
    assert (measured.non_torch_bytes, measured.neighbour_bytes) == (256 * MiB, 2 * GiB)
    assert (measured.warmup_peak_increase_bytes, measured.labels) == (3 * GiB, {"model": "toy"})
    budget = Budget.load(SAVED / "budget-format-1.json")
    assert budget == kvbudget.kv_budget(measured, 0.5, reserves={"graphs": 256 * MiB})
    assert budget.available_bytes == 10 * GiB


@pytest.mark.parametrize("kind", [Profile, Budget])
def test_format_1_is_saved_again_with_nothing_lost(kind):
    def within(old, new):
        if not isinstance(old, dict):
            return old == new
        return all(within(value, new[name]) for name, value in old.items())

    path = SAVED / f"{kind.__name__.lower()}-format-1.json"
    old, new = json.loads(path.read_text()), json.loads(kind.load(path).to_json())
    assert within(old | {"format_version": 2}, new)


def test_format_2_still_opens():
    measured = Profile.load(SAVED / "profile-format-2.json")
    assert (measured.headroom_bytes, measured.baseline.identity) == (3 * GiB, "fake card 0")
    with pytest.warns(RuntimeWarning, match="a note"):
        budget = kvbudget.kv_budget(measured, 0.9)
    assert budget == Budget.load(SAVED / "budget-format-2.json")
    assert (budget.available_bytes, budget.limited_by) == (33 * GiB, "allocator_limit")


@pytest.mark.parametrize(
    "content", ['{"model_type": "qwen3"}', "print('kvbudget.profile')", "[]", "\n", "other kind"]
)
def test_saving_leaves_any_other_file_alone(record, tmp_path, content):
    if content == "other kind":
        other = "budget" if isinstance(record, Profile) else "profile"
        content = (SAVED / f"{other}-format-1.json").read_text()
    (tmp_path / "file").write_text(content)
    (tmp_path / "link").symlink_to("file")
    for name in "file", "link":
        with pytest.raises(InputError, match="left alone"):
            record.save(tmp_path / name)
    assert (tmp_path / "file").read_text() == content


@pytest.mark.parametrize("mode", [0o600, 0o664])
@pytest.mark.parametrize("length", [0, 60, None], ids=["empty", "cut short", "whole"])
def test_saving_replaces_its_own_kind_and_keeps_the_mode(record, tmp_path, mode, length):
    path = tmp_path / ("long" * 62)
    path.write_text(record.to_json()[:length])
    path.chmod(mode)
    record.save(path)
    assert (type(record).load(path), stat.S_IMODE(path.stat().st_mode)) == (record, mode)


def test_a_new_file_follows_the_umask_and_a_pipe_is_written_in_place(record, tmp_path):
    (tmp_path / "plain").touch()
    record.save(tmp_path / "new")
    assert (tmp_path / "new").stat().st_mode == (tmp_path / "plain").stat().st_mode
    reading, writing = os.pipe()
    record.save(f"/dev/fd/{writing}")
    os.close(writing)
    with os.fdopen(reading) as pipe:
        assert pipe.read() == record.to_json()


def test_threads_that_save_at_once_always_leave_a_whole_file(record, tmp_path):
    def save_and_load(_):
        record.save(tmp_path / "saved.json")
        return type(record).load(tmp_path / "saved.json")

    with ThreadPoolExecutor(8) as pool:
        assert set(pool.map(save_and_load, range(100))) == {record}
    assert [path.name for path in tmp_path.iterdir()] == ["saved.json"]


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda text: text[:40], "not valid JSON"),
        (lambda text: "[]", "not a saved"),
        (lambda text: json.dumps(json.loads(text) | {"format_version": 3}), "upgrade kvbudget"),
        (lambda text: text.replace("total_bytes", "total"), "damaged"),
        (lambda text: text.replace(str(24 * GiB), '"24"'), "damaged"),
    ],
)
def test_a_damaged_file_names_itself_and_the_cause(record, tmp_path, damage, cause):
    (tmp_path / "saved.json").write_text(damage(record.to_json()))
    with pytest.raises(InputError, match=rf"saved\.json: .*{cause}"):
        type(record).load(tmp_path / "saved.json")


def test_a_missing_file_or_folder_is_an_input_error(record, tmp_path):
    for call in (record.save, type(record).load):
        with pytest.raises(InputError, match="No such file"):
            call(tmp_path / "absent" / "saved.json")


@pytest.mark.parametrize("error_type", ERRORS)
def test_every_error_pickles_with_its_details(error_type):
    error = error_type("the message")
    vars(error).update(dict.fromkeys(vars(error), 7))
    copy = pickle.loads(pickle.dumps(error))
    assert isinstance(copy, kvbudget.KVBudgetError)
    assert (type(copy), str(copy), vars(copy)) == (error_type, "the message", vars(error))
