import kvbudget
from kvbudget import GiB
from kvbudget_fake import FakeDevice


class Leaky(FakeDevice):
    def free(self, handle):
        pass


def test_sound_device_exits_0_and_shows_its_skips(cli):
    result = cli("check", "fake:h100-80gb")
    assert result.code == 0
    assert "passed  peak outlives release\n" in result.out
    assert "skipped each index is a device of its own (the device was not chosen by" in result.out
    assert result.out.splitlines()[-1].startswith("fake:h100-80gb conforms: ")


def test_broken_device_exits_1_with_each_reason(cli):
    with kvbudget.use_device(Leaky(total_bytes=24 * GiB), names=["acme"]):
        text, report = cli("check", "acme"), cli("check", "acme", "--json")
    assert (text.code, report.code, report.json["conforms"]) == (1, 1, False)
    assert "acme does not conform" in text.out
    assert {
        "rule": "free_returns_all_that_malloc_took",
        "outcome": "failed",
        "reason": "malloc and free left behind 1.00 GiB, not about 0 B",
    } in report.json["rules"]


def test_unknown_device_exits_2_in_one_line(cli):
    result = cli("check", "[bold]tpu:0")
    assert (result.code, result.out, result.err.count("\n")) == (2, "", 1)
    assert "'[bold]tpu:0'" in result.err
