"""Usage by process, from DCMI, the management library that comes with the driver."""

import ctypes
from collections.abc import Callable

from kvbudget import CapabilityError

# The call takes no capacity, so the table is far longer than the driver's limit of processes.
_TABLE_LENGTH = 1024


class _ProcessMemory(ctypes.Structure):
    _fields_ = (("pid", ctypes.c_int), ("used_bytes", ctypes.c_ulong))


def open_process_table(logical_id: int) -> Callable[[], list[tuple[int, int]]]:
    try:
        dcmi = ctypes.CDLL("libdcmi.so")
        locate = dcmi.dcmi_get_card_id_device_id_from_logicid
        list_processes = dcmi.dcmi_get_device_resource_info
    except (OSError, AttributeError) as error:
        raise CapabilityError(f"the management library cannot load: {error}") from None

    board, chip = ctypes.c_int(), ctypes.c_int()

    def query() -> tuple[int, list[tuple[int, int]]]:
        table, count = (_ProcessMemory * _TABLE_LENGTH)(), ctypes.c_int(_TABLE_LENGTH)
        code = list_processes(board, chip, table, ctypes.byref(count))
        return code, [] if code else [(row.pid, row.used_bytes) for row in table[: count.value]]

    code = (
        dcmi.dcmi_init()
        or locate(ctypes.byref(board), ctypes.byref(chip), logical_id)
        or query()[0]
    )
    if code:
        raise CapabilityError(f"the management library refused the query with code {code}")
    return lambda: query()[1]
