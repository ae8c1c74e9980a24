"""A card's tensors that go through torch.multiprocessing are lent, not copied."""

import pickle
import sys

import pytest

from kvbudget import GiB
from kvbudget.fitting import run
from kvbudget_fake import FakeDevice, emulate

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="run needs Linux")

PROGRAM = """
import sys, pytest, torch, torch.multiprocessing
from kvbudget import GiB, UnsupportedError
kind = sys.argv[1]
module = getattr(torch, kind)

def borrower(pipe, weight):
    small, view, large, counts, nothing = pipe.recv()
    assert type(weight) is torch.nn.Parameter and weight.requires_grad
    assert (str(view.device), view.tolist(), nothing.numel()) == (f"{kind}:1", [1, 2], 0)
    assert (large.max().item(), module.memory_allocated(1)) == (3, 0)
    small.add_(10)
    assert view.tolist() == [11, 12]
    large.fill_(0.5)
    counts.copy_((torch.randn(GiB // 8, device=counts.device) > 0).sum())
    pipe.send("written")
    pipe.recv()
    assert small.tolist() == [0, 0, 0]
    del large
    pipe.send("dropped")

if __name__ == "__main__":
    module.set_device(1)
    context = torch.multiprocessing.get_context("spawn")
    pipe, theirs = context.Pipe()
    weight = torch.nn.Parameter(torch.ones(2, device=kind))
    child = context.Process(target=borrower, args=(theirs, weight))
    child.start()
    theirs.close()
    small, large = torch.arange(3, device=kind), torch.full((GiB,), 3.0, device=kind)
    counts = torch.zeros((), dtype=torch.int64, device=kind)
    pipe.send([small, small[1:], large, counts, small.new_empty(0)])
    pipe.recv()
    assert (small.tolist(), large.min().item()) == ([10, 11, 12], 0.5)
    with pytest.raises(UnsupportedError, match="unknown"):
        counts.item()
    small.zero_()
    del large
    assert module.memory_allocated() > 4 * GiB
    pipe.send("deleted")
    pipe.recv()
    module.ipc_collect()
    assert module.memory_allocated() < GiB
    child.join()
    sys.exit(child.exitcode)
"""


@pytest.mark.parametrize(("card", "kind"), [("l4", "cuda"), ("ascend-910b-64gb", "npu")])
def test_both_see_each_others_writes_and_the_lender_pays(tmp_path, capfd, card, kind):
    (program := tmp_path / "lend.py").write_text(PROGRAM)
    result = run([sys.executable, program, kind], f"fake:{card},count=2")
    assert result.exit_status == 0, capfd.readouterr().err
    assert 4 * GiB < result.card_peak_bytes[1] < 8 * GiB


def test_a_storage_can_be_made_on_a_card():
    with emulate(FakeDevice(2 * GiB)) as fake:
        storage = torch.UntypedStorage(GiB, device="cuda")
        assert (str(storage.device), fake.allocated()) == ("cuda:0", GiB)
        assert torch.UntypedStorage([1, 2], device="cuda").cpu().tolist() == [1, 2]
    assert torch.UntypedStorage([3]).tolist() == [3]


def test_torchs_functions_can_be_sent_to_a_pool(fake):
    for function in torch.cuda._is_in_bad_fork, torch.cuda.device_memory_used:
        assert pickle.loads(pickle.dumps(function)) is function
