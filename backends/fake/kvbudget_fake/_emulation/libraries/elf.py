"""Just enough of ELF to let an extension load where the vendor's driver is not installed.

The library that this writes has no code. Its symbols are the addresses of functions that are
already in this process, so it needs no compiler.
"""

import mmap
import struct
from collections.abc import Mapping
from pathlib import Path

_HEADER = struct.Struct("<16sHHIQQQIHHHHHH")
_SEGMENT = struct.Struct("<IIQQQQQQ")
_SECTION = struct.Struct("<IIQQQQIIQQ")
_SYMBOL = struct.Struct("<IBBHQQ")
_ENTRY = struct.Struct("<qQ")
_IDENTITY = b"\x7fELF\x02\x01\x01"  # 64 bits, least significant byte first.
_SHARED_OBJECT, _DYNAMIC_SYMBOLS = 3, 11
_LOAD, _DYNAMIC, _STACK = 1, 2, 0x6474E551
_READ_WRITE, _PAGE = 6, 1 << 16
_GLOBAL_FUNCTION, _ABSOLUTE = 0x12, 0xFFF1
_HASH, _STRINGS, _SYMBOLS, _STRINGS_SIZE, _SYMBOL_SIZE, _SONAME = 4, 5, 6, 10, 11, 14


def read_needs(path: Path) -> tuple[int, list[str]]:
    """Return a library's machine, and the symbols that it leaves for others to define."""
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        header = _HEADER.unpack_from(data)
        machine, start, count = header[2], header[6], header[12]
        sections = [_SECTION.unpack_from(data, start + n * _SECTION.size) for n in range(count)]
        names = []
        for _, kind, _, _, offset, size, link, *_ in sections:
            if kind == _DYNAMIC_SYMBOLS:
                for name, _, _, section, *_ in _SYMBOL.iter_unpack(data[offset : offset + size]):
                    at = sections[link][4] + name
                    names += [] if section else [data[at : data.find(b"\0", at)].decode()]
    return machine, names


def write_library(soname: str, machine: int, addresses: Mapping[str, int]) -> bytes:
    strings, symbols = b"\0" + soname.encode() + b"\0", bytes(_SYMBOL.size)
    for name, address in addresses.items():
        symbols += _SYMBOL.pack(len(strings), _GLOBAL_FUNCTION, 0, _ABSOLUTE, address, 0)
        strings += name.encode() + b"\0"
    # One bucket, whose chain runs from the last symbol down to the first.
    count = len(addresses)
    table = struct.pack(f"<{count + 4}I", 1, count + 1, count, 0, *range(count))
    dynamic_at = _HEADER.size + 3 * _SEGMENT.size
    dynamic_size = 7 * _ENTRY.size
    symbols_at = dynamic_at + dynamic_size
    table_at = symbols_at + len(symbols)
    strings_at = table_at + len(table)
    size = strings_at + len(strings)
    entries = {_HASH: table_at, _STRINGS: strings_at, _SYMBOLS: symbols_at, _SONAME: 1}
    entries |= {_STRINGS_SIZE: len(strings), _SYMBOL_SIZE: _SYMBOL.size, 0: 0}
    layout = _HEADER.size, 0, 0, _HEADER.size, _SEGMENT.size, 3, _SECTION.size, 0, 0
    return b"".join(
        [
            _HEADER.pack(_IDENTITY, _SHARED_OBJECT, machine, 1, 0, *layout),
            _SEGMENT.pack(_LOAD, _READ_WRITE, 0, 0, 0, size, size, _PAGE),
            _SEGMENT.pack(_DYNAMIC, _READ_WRITE, *[dynamic_at] * 3, *[dynamic_size] * 2, 8),
            _SEGMENT.pack(_STACK, _READ_WRITE, 0, 0, 0, 0, 0, 16),
            *(_ENTRY.pack(*entry) for entry in entries.items()),
            symbols,
            table,
            strings,
        ]
    )
