from importlib.util import find_spec

import pytest

# pytester unloads whatever its test imported, and torch does not survive a second import.
needs_torch = pytest.mark.skipif(find_spec("torch") is None, reason="needs torch")

PLAIN_GPU_TEST = """
    import pytest
    import torch

    @pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
    def test_4_gib():
        assert torch.cuda.get_device_properties(0).total_memory > 1 << 30
        tensor = torch.empty(4 << 30, dtype=torch.uint8, device="cuda:0")
        assert torch.cuda.memory_allocated(0) == 4 << 30
        del tensor
        torch.cuda.empty_cache()
        assert torch.cuda.memory_reserved(0) == 0
"""


@pytest.fixture(autouse=True)
def only_this_plugin(pytester, monkeypatch):
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    monkeypatch.setenv("PYTEST_ADDOPTS", "-p kvbudget --strict-markers")


@needs_torch
def test_a_plain_torch_test_passes_on_an_l4_and_runs_out_of_memory_on_2_gib(pytester):
    pytester.makeconftest("import torch\nassert torch.cuda.is_available()")
    on_2_gib = """
    @pytest.mark.parametrize("fake_device", ["2GiB"], indirect=True)
    def test_small_card(fake_device):
        test_4_gib()
    """
    pytester.makepyfile(PLAIN_GPU_TEST + on_2_gib)
    result = pytester.runpytest_subprocess("--fake-device", "l4")
    result.assert_outcomes(passed=1, failed=1)
    result.stdout.fnmatch_lines(["E *OutOfMemoryError: CUDA out of memory*capacity of 2.00 GiB*"])


def test_the_suites_card_is_the_fixtures_and_children_get_one_like_it(pytester):
    pytester.makepyfile(
        """
        import subprocess, sys, kvbudget

        def test_card(fake_device):
            assert fake_device is kvbudget.open_device("npu:0")
            source = "import kvbudget; print(kvbudget.open_device('npu').mem_get_info()[1])"
            assert int(subprocess.check_output([sys.executable, "-c", source])) == 3 << 30
        """
    )
    result = pytester.runpytest_subprocess("--fake-device", "fake:3GiB,allocator=ascend")
    result.assert_outcomes(passed=1)


@needs_torch
def test_torch_npu_imports_first_and_torch_follows_a_card_that_the_fixture_chose(pytester):
    pytester.makepyfile(
        """
        import pytest

        torch_npu = pytest.importorskip("torch_npu")
        import torch

        @pytest.mark.parametrize("fake_device", ["1GiB,allocator=ascend"], indirect=True)
        def test_chosen(fake_device):
            tensor = torch.empty(1000, dtype=torch.uint8, device="npu")
            assert fake_device.allocated() == torch_npu.npu.memory_allocated() > tensor.nbytes

        def test_suite():
            assert torch.npu.mem_get_info()[1] == 3 << 30
        """
    )
    result = pytester.runpytest_subprocess("--fake-device", "3GiB,allocator=ascend")
    result.assert_outcomes(passed=2)


def test_unused_it_imports_nothing_else(pytester):
    pytester.makepyfile(
        """
        import sys

        def test_modules():
            assert "kvbudget_fake.pytest_plugin" in sys.modules
            assert not {"torch", "kvbudget", "kvbudget_fake._fake"} & set(sys.modules)
        """
    )
    pytester.runpytest_subprocess().assert_outcomes(passed=1)


def test_an_unknown_card_is_a_usage_error(pytester):
    result = pytester.runpytest_subprocess("--fake-device", "l5000")
    assert result.ret == pytest.ExitCode.USAGE_ERROR
    assert "l5000" in result.stderr.str()
    assert "Traceback" not in result.stderr.str()


def test_the_marker_and_the_fixture(pytester):
    pytester.makepyfile(
        """
        import pytest
        from kvbudget import GiB, MiB

        @pytest.mark.parametrize("fake_device", ["1GiB"], indirect=True)
        @pytest.mark.parametrize("size", [110, 112, 2048])
        @pytest.mark.memory_guard("100MiB", tolerance=1.1)
        def test_size(fake_device, size):
            assert fake_device.mem_get_info() == (GiB, GiB)
            fake_device.allocate(size * MiB)

        @pytest.mark.memory_guard(leak=0)
        def test_leak(fake_device):
            fake_device.malloc(2 * MiB)

        @pytest.mark.memory_guard("1GiB", section="capture")
        def test_section():
            pass

        @pytest.mark.memory_guard("1GiB", section="capture")
        def test_skip():
            pytest.skip()

        @pytest.mark.memory_guard("1GiB", 1.3)
        def test_misuse():
            pass
        """
    )
    result = pytester.runpytest_subprocess()
    result.assert_outcomes(passed=1, failed=5, skipped=1)
    result.stdout.fnmatch_lines(
        [
            "memory_guard: *used 112.00 MiB*allowed 110.00 MiB*baseline of 100.00 MiB times 1.1",
            "E *DeviceOutOfMemoryError*",
            "memory_guard: *leaked 2.00 MiB*",
            "memory_guard: section 'capture' never ran*",
            "memory_guard() takes *; after the baseline, name each argument*",
        ]
    )
