"""An engine small enough to start in every test run. Its first flag names what it does."""

import json
import os
import signal
import time
from pathlib import Path

import kvbudget_vllm
from kvbudget import GiB, UnsupportedError
from kvbudget.planning import Cache, Plan, Verdict
from kvbudget.planning.emulated import Meter, explain_failure

WEIGHTS, ACTIVATIONS, BLOCK = 4 * GiB, GiB, GiB // 64


class Engine:
    name, title, platforms = "toy-1.0", "Toy", ("cuda",)
    flags = kvbudget_vllm.engines[0].flags
    dry_runner = "tests.dry_run.toy:RUNNER"

    def plan(self, request, settings):
        raise NotImplementedError


class Runner:
    distribution = os.environ.get("TOY_DISTRIBUTION", "torch")

    def check_card(self, card):
        pass

    def disk_bytes(self, release):
        return int(os.environ.get("TOY_DISK_BYTES", 1 << 20))

    def install(self, installer, release):
        installer.install(f"toy-engine=={release}", alone=True)
        while Path(os.environ["TOY_GATE"]).exists():
            time.sleep(0.02)

    def variables(self, given):
        return {}

    def load(self, host, *, for_many):
        import torch

        self.library = torch.library.Library("toy", "DEF")
        self.library.define("widen(Tensor x, int times) -> Tensor")

    def start(self, host, job):
        import torch

        action, *values = job.args or ["--serve"]
        settings = {"max_model_len": 1024, "gpu_memory_utilization": 0.5}
        common = {"device": host.card.name, "engine": host.engine, "settings": settings}
        if job.snapshot:
            host.simulation.record_history()
        meter = Meter(host)
        meter.baseline()
        try:
            host.begin("weights")
            weights = torch.empty(WEIGHTS, dtype=torch.uint8, device="cuda")
            meter.loaded()
            host.begin("profile")
            torch.empty(ACTIVATIONS, dtype=torch.uint8, device="cuda")
            ACTIONS[action](host, weights, *values)
            meter.profiled()
        except Exception as error:
            failure = explain_failure(error, host.simulation.remarks, packages=["tests"])
            if failure.kind == "shortfall":
                raise UnsupportedError(failure.message) from None
            return Verdict(fits=False, phase=host.phase, problem=failure.message, **common)
        meter.finished(started=True)
        profile, requested = meter.profile({}), host.card.total_bytes // 2
        available = requested - profile.after.peak_allocated_bytes
        host.keep(profile, [host.simulation.history()] if job.snapshot else [])
        assumptions = (*meter.assumptions(), *host.assumptions())
        memory = meter.memory(
            requested_bytes=requested,
            cache_bytes=available,
            cache_taken_bytes=0,
            padding_bytes=0,
            graph_bytes=0,
            charged=["weights", "activations", "non_torch"],
            charges_unused=False,
            assumptions=assumptions,
        )
        blocks = available // BLOCK
        cache = Cache(
            block_size=1024,
            num_blocks=blocks,
            kv_tokens=1024 * blocks,
            max_concurrency=blocks,
            resident_requests=blocks,
            largest_model_len=1024,
            blocks_per_request=1,
            block_bytes=BLOCK,
            state_bytes=0,
        )
        return Plan(fits=True, memory=memory, cache=cache, assumptions=assumptions, **common)


def refuse(host, weights):
    raise ValueError("Toy takes no such model.")


def widen(host, weights):
    import torch

    torch.ops.toy.widen(weights, 2)


def hang(host, weights):
    print("hanging in", os.getpid(), Path.cwd())
    time.sleep(600)


def list_files(host, weights, name):
    folder = Path(host.fetch_model(name).path)
    print("files", json.dumps({each.name: each.stat().st_size for each in folder.iterdir()}))


ACTIONS = {
    "--serve": lambda host, weights: None,
    "--refuse": refuse,
    "--widen": widen,
    "--hang": hang,
    "--files": list_files,
    "--overflow": lambda host, weights: weights.new_empty(host.card.total_bytes),
    "--slip": lambda host, weights: [][0],
    "--crash": lambda host, weights: os.kill(os.getpid(), signal.SIGKILL),
    "--read": lambda host, weights: weights[: 8 << 20].random_()[0].item(),
    "--eval": lambda host, weights, code: exec(code, {}),
}
ENGINE, RUNNER = Engine(), Runner()
