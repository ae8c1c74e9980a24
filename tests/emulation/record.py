"""Record the cases on this machine's CUDA card: python -m tests.emulation.record."""

import gc
import json
from pathlib import Path

import torch
import transformers

from tests.emulation.cases import CASES, measure

READINGS = Path(__file__).with_name("gpu-readings.jsonl")


def lines():
    card = torch.cuda.get_device_name()
    yield {"card": card, "torch": torch.__version__, "transformers": transformers.__version__}
    gc.freeze()  # Otherwise collecting takes longer than the cases do.
    for name, case in CASES.items():
        gc.collect()
        torch._C._cuda_clearCublasWorkspaces()
        torch.cuda.empty_cache()
        yield {"case": name, **measure(case)}


if __name__ == "__main__":
    READINGS.write_text("".join(json.dumps(line) + "\n" for line in lines()))
