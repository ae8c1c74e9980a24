"""An executor with one worker for each pipeline stage. The first is in the engine's own process."""

import multiprocessing
import os
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

import cloudpickle
from vllm.v1.executor.uniproc_executor import UniProcExecutor

from kvbudget import UnsupportedError
from kvbudget.planning.emulated import Failure, Host, Job
from kvbudget_vllm._dry_run.failures import FailureError, explain
from kvbudget_vllm._dry_run.stage import Report, Stage


class Pipeline:
    """Making one forks the later stages, which then only answer calls."""

    def __init__(self, host: Host, job: Job, config: Any) -> None:
        self._host = host
        stages = config.parallel_config.pipeline_parallel_size
        self._width = config.parallel_config.world_size // stages
        self.worker_configs: list[Any] = []
        pipes = [multiprocessing.Pipe() for _ in range(1, stages)]
        self._place = host.fork([each * self._width for each in range(stages)])
        self._peers = [] if self._place else [ours for ours, _ in pipes]
        self._unanswered: list[Any] = []
        for place, (_, theirs) in enumerate(pipes, 1):
            if place != self._place:
                theirs.close()
        self._stage = Stage(host, job, config)
        if self._place:
            self._serve(config, pipes[self._place - 1][1])

    def executor_class(self) -> type[Any]:
        pipeline = self

        class OneRankOfEachStage(UniProcExecutor):  # type: ignore[misc]
            supports_pp = True

            def _distributed_args(self) -> tuple[str, int, int]:
                return f"file://{os.devnull}", pipeline._place * pipeline._width, 0

            def _init_executor(self) -> None:
                pipeline._unanswered = list(pipeline._peers)
                with pipeline._blaming_peers():
                    pipeline._stage.load(super()._init_executor)
                self.driver_worker.global_rank = self._distributed_args()[1]
                pipeline._gather(pipeline._peers)

            def collective_rpc(
                self, method: Any, timeout: Any = None, args: Any = (), kwargs: Any = None, **_: Any
            ) -> list[Any]:
                return pipeline._call(super().collective_rpc, method, args, kwargs)

            def shutdown(self) -> None:
                pass

        return OneRankOfEachStage

    def reports(self, *, started: bool) -> list[Report]:
        """A start that failed within a stage has only the first one's."""
        peers = self._peers if started or not self._unanswered else []
        self._ask(peers, None, started, None)
        return [self._stage.report(started=started), *self._gather(peers)]

    def _call(self, local: Any, method: Any, args: Any, kwargs: Any) -> list[Any]:
        if method == "initialize_from_config":
            self.worker_configs = args[0][:: self._width]
        self._ask(self._peers, method, args, kwargs)
        with self._blaming_peers():
            own = self._stage.call(method, lambda: local(method, args=args, kwargs=kwargs)[0])
        return [each for each in (own, *self._gather(self._peers)) for _ in range(self._width)]

    @contextmanager
    def _blaming_peers(self) -> Iterator[None]:
        """This stage may only have been waiting for one that failed."""
        try:
            yield
        except UnsupportedError:
            self._gather([peer for peer in self._peers if peer.poll()])
            self._unanswered = list(self._peers)
            raise

    def _ask(self, peers: list[Any], *call: Any) -> None:
        self._unanswered = list(peers)
        for peer in peers:
            peer.send_bytes(cloudpickle.dumps(call))

    def _gather(self, peers: list[Any]) -> list[Any]:
        self._unanswered, answers = list(peers), []
        for peer in peers:
            try:
                answers.append(answer := cloudpickle.loads(peer.recv_bytes()))
            except (EOFError, OSError):
                answer = Failure("shortfall", "its process died")
            if isinstance(answer, Failure):
                message = f"On pipeline stage {self._peers.index(peer) + 1}: {answer.message}"
                raise FailureError(answer._replace(message=message))
        self._unanswered = []
        return answers

    def _serve(self, config: Any, pipe: Any) -> NoReturn:
        try:
            executor, answer = self.executor_class()(config), None
            while True:
                pipe.send_bytes(cloudpickle.dumps(answer))
                method, args, kwargs = cloudpickle.loads(pipe.recv_bytes())
                if method is None:
                    answer = self._stage.report(started=args)
                else:
                    answer = executor.collective_rpc(method, args=args, kwargs=kwargs)[0]
        except BaseException as error:
            traceback.print_exc()
            pipe.send_bytes(cloudpickle.dumps(explain(self._host, error)))
        finally:
            os._exit(0)
