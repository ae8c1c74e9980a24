"""Which of vLLM's errors are its verdict."""

import re

from kvbudget.planning.emulated import Failure, Host, explain_failure

_OUT_OF_ROOM = re.compile(
    r"No available memory|KV cache is needed|larger than the (available|maximum number of tokens)"
    r"|Free memory on device|out of memory|exceeds available Mamba cache",
    re.IGNORECASE,
)
_OUR_DOING = re.compile(
    r"a dry run|skip.tokenizer.init|tokenizer (is|must)|load.format|\bdummy\b|offline|repository ID"
    r"|No such file|\bnvcc\b|CUDA_HOME|CUDA toolkit"
    r"|multicast|NVLink|NVLS|IMEX|fabric|P2P|symmetric mem",
    re.IGNORECASE,
)
_ENGINE_PACKAGES = "vllm", "vllm_ascend"


class FailureError(Exception):
    """Carries a failure that has already been explained, such as a later stage's."""


def explain(host: Host, error: BaseException) -> Failure:
    if isinstance(error, FailureError):
        failure: Failure = error.args[0]
        return failure
    remarks = host.simulation.remarks
    failure = explain_failure(error, remarks, packages=_ENGINE_PACKAGES)
    if failure.kind == "refusal" and _OUT_OF_ROOM.search(failure.message):
        return failure._replace(kind="memory")
    if re.search("trust.remote.code", failure.message):
        return Failure(
            "input",
            "this model needs the Python code in its repository, which a pasted "
            "--trust-remote-code does not allow; if you trust it, add --run-model-code",
        )
    if failure.kind == "refusal" and _OUR_DOING.search(failure.message):
        failure = Failure("shortfall", f"vLLM needs what a dry run leaves out: {failure.message}")
    # While a batch runs, a check may fail because values and other ranks are made up.
    computing = host.phase in ("profile", "warm-up") and not isinstance(error, NotImplementedError)
    if failure.kind == "refusal" and computing:
        failure = Failure(
            "shortfall", f"a check failed, perhaps for the stand-ins: {failure.message}"
        )
    unloaded = [each.subject for each in remarks if each.kind == "library"]
    if unloaded and failure.kind in ("refusal", "shortfall"):
        return Failure(
            "shortfall", f"{failure.message} (these did not load: {'; '.join(unloaded)})"
        )
    return failure
