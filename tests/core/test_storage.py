import json
import pickle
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


def test_format_1_still_opens():
    measured = Profile.load(SAVED / "profile-format-1.json")
    assert (measured.weights_bytes, measured.transient_bytes) == (512 * MiB, GiB)
    assert (measured.non_torch_bytes, measured.neighbour_bytes) == (256 * MiB, 2 * GiB)
    assert (measured.warmup_peak_increase_bytes, measured.labels) == (3 * GiB, {"model": "toy"})
    budget = Budget.load(SAVED / "budget-format-1.json")
    assert budget == kvbudget.kv_budget(measured, 0.5, reserves={"graphs": 256 * MiB})
    assert budget.available_bytes == 10 * GiB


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
