"""The ``acl`` package that comes with CANN. Each call gives its results and then a code."""

import ctypes
from typing import Any

from kvbudget_fake._emulation.libraries import copying
from kvbudget_fake._emulation.libraries.acl import library

_WORD = ctypes.c_uint64


def _call(name: str, *args: Any) -> int:
    return int(ctypes.CFUNCTYPE(ctypes.c_int)(library.address_of(name))(*args))


def _malloc(size: int, policy: int = 0) -> tuple[int, int]:
    code = _call("aclrtMalloc", ctypes.byref(pointer := _WORD()), _WORD(size))
    return pointer.value, code


def _memory(kind: int) -> tuple[int, int, int]:
    free, total = _WORD(), _WORD()
    code = _call("aclrtGetMemInfo", kind, ctypes.byref(free), ctypes.byref(total))
    return free.value, total.value, code


def _memcpy(target: int, room: int, source: int, nbytes: int, kind: int) -> int:
    if nbytes > room:
        return library.bad_value
    copying.copy(target, source, nbytes)
    return 0


MEMBERS: dict[str, dict[str, Any]] = {
    "acl": {"init": lambda *_: 0, "finalize": lambda: 0},
    "acl.rt": {
        "set_device": lambda ordinal: _call("aclrtSetDevice", ordinal),
        "malloc": _malloc,
        "free": lambda pointer: _call("aclrtFree", _WORD(pointer)),
        "get_mem_info": _memory,
        "memcpy": _memcpy,
    },
}
