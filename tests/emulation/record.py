"""Record the cases on this machine's CUDA card: python -m tests.emulation.record [FILE]."""

import gc
import json
import sys
from pathlib import Path

import torch
import transformers

from tests.emulation.cases import CASES, measure

READINGS = Path(__file__).with_name("gpu-readings.json")


def record(measure=measure):
    readings = {}
    gc.freeze()  # Otherwise collecting takes longer than the cases do.
    for name, case in CASES.items():
        gc.collect()
        torch._C._cuda_clearCublasWorkspaces()
        torch.cuda.empty_cache()
        readings[name] = measure(case)
    return {
        "card": torch.cuda.get_device_name(),
        "torch": torch.__version__,
        "transformers": transformers.__version__,
        "cases": readings,
    }


if __name__ == "__main__":
    Path(sys.argv[1] if sys.argv[1:] else READINGS).write_text(
        json.dumps(record(), indent=1) + "\n"
    )
