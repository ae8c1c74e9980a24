"""Reading a command's output, of any length, for signs that memory ran short."""

import enum
import re
from collections.abc import Iterable

_TAIL_BYTES = 8192
_LONGEST_LINE = 1 << 16
# Tracebacks quote source, where a message is only text that was not necessarily raised.
_TRACEBACK_OPENINGS = (b'  file "', b"= failures =", b"= errors =")
_QUOTED_SOURCE = re.compile(rb">   |    (?! *\|)")


class Outcome(enum.Enum):
    PASS = enum.auto()
    EXHAUSTED = enum.auto()
    """The device refused an allocation."""
    SHORTFALL = enum.auto()
    """The program found its allowance too small."""
    INCONCLUSIVE = enum.auto()


_EXHAUSTED = (
    # torch on each device type, and the CUDA and HIP runtimes' own wording.
    "cuda out of memory",
    "hip out of memory",
    "npu out of memory",
    "xpu out of memory",
    "error: out of memory",
    "outofmemoryerror:",
    "_status_alloc_failed",
    "cuda_error_out_of_memory",
    "cudaerrormemoryallocation",
    # Triton.
    "[cuda]: out of memory",
    # CANN: EL0004 and 207001 are its codes for a failed device allocation.
    "el0004",
    "failed to apply for memory",
    "error code is 207001",
    "error code:207001",
    # vLLM, when the share that it was told to take is not free.
    "is less than desired gpu memory utilization",
)
_SHORTFALL = (
    "no available memory for the cache blocks",
    "larger than the available kv cache memory",
    "tokens that can be stored in kv cache",
    "cannot auto-fit max_model_len",
    "exceeds available mamba cache blocks",
    "insufficientmemoryerror:",
)


class OutputScanner:
    """Keeps the end of a stream, and which kinds of message it held. Case is ignored."""

    def __init__(self, own_messages: Iterable[str] = ()) -> None:
        self._sought = {
            Outcome.EXHAUSTED: [message.encode() for message in _EXHAUSTED],
            Outcome.SHORTFALL: [
                message.strip().encode(errors="surrogateescape").lower()
                for message in (*_SHORTFALL, *own_messages)
            ],
        }
        self._seen: set[Outcome] = set()
        self._after_traceback = False
        self._tail = b""
        self._open_line = b""

    def feed(self, chunk: bytes) -> None:
        self._tail = (self._tail + chunk[-_TAIL_BYTES:])[-_TAIL_BYTES:]
        text = self._open_line + chunk.lower()
        plain = b"" if self._after_traceback else _before_traceback(text)
        self._after_traceback |= len(plain) < len(text)
        rest = text[len(plain) :]
        for outcome, messages in self._sought.items():
            if outcome not in self._seen and any(
                each in plain or _says(rest, each) for each in messages
            ):
                self._seen.add(outcome)
        self._open_line = text[text.rfind(b"\n") + 1 :][-_LONGEST_LINE:]

    @property
    def tail(self) -> str:
        return self._tail.decode(errors="replace")

    @property
    def failure(self) -> Outcome:
        """What a failure with this output means."""
        return next((each for each in self._sought if each in self._seen), Outcome.INCONCLUSIVE)


def _before_traceback(text: bytes) -> bytes:
    for opening in _TRACEBACK_OPENINGS:
        text = text.partition(opening)[0]
    return text


def _says(text: bytes, message: bytes) -> bool:
    position = text.find(message)
    while position >= 0:
        if not _QUOTED_SOURCE.match(text, text.rfind(b"\n", 0, position) + 1):
            return True
        line_end = text.find(b"\n", position)
        position = text.find(message, line_end) if line_end >= 0 else -1
    return False
