"""vllm-ascend's worker, with its graph capture in a section that a test can guard."""

from vllm_ascend.worker.worker import NPUWorker

from kvbudget.testing import memory_section


class Worker(NPUWorker):
    def init_device(self):
        super().init_device()
        runner = self.model_runner
        runner.capture_model = memory_section("capture")(runner.capture_model)
