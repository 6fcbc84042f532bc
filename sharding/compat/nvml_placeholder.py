"""A stub NVML library that lets FBGEMM's CUDA build load on a host without an NVIDIA driver.

FBGEMM links against the driver's management library (NVML) for six NVLink queries that CPU training
never makes. If the real library cannot be loaded, a stub is assembled in memory, for this process
only. It needs no compiler, and because it is never on disk, it cannot shadow a driver that is
installed later.
"""

import ctypes
import os
import platform
import struct
from pathlib import Path
from typing import NamedTuple

SONAME = "libnvidia-ml.so.1"
FUNCTION_NAMES = [
    "nvmlInit_v2",
    "nvmlDeviceGetCount_v2",
    "nvmlDeviceGetHandleByIndex_v2",
    "nvmlDeviceGetNvLinkRemotePciInfo_v2",
    "nvmlDeviceGetNvLinkState",
    "nvmlDeviceGetPciInfo_v3",
]


class _Architecture(NamedTuple):
    elf_machine: int
    function_code: bytes  # The machine code of `return NVML_ERROR_DRIVER_NOT_LOADED`.


class _Segment(NamedTuple):
    segment_type: int
    permissions: int
    offset: int
    size: int


_ARCHITECTURES = {
    "x86_64": _Architecture(62, bytes.fromhex("b809000000c3")),
    "aarch64": _Architecture(183, bytes.fromhex("20018052c0035fd6")),
}

# The offset of each part in the file, which is also its virtual address.
_PAGE_BYTES = 0x10000
_CODE_OFFSET = 0x140
_HASH_TABLE_OFFSET = 0x180
_SYMBOL_TABLE_OFFSET = 0x200
_STRING_TABLE_OFFSET = 0x400
_DYNAMIC_SECTION_OFFSET = _PAGE_BYTES

# Constants of the ELF64 format, named as in <elf.h>.
_ELF_IDENTIFICATION = b"\x7fELF\x02\x01\x01".ljust(16, b"\0")  # 64-bit, little-endian, version 1.
_FILE_HEADER_BYTES = 64
_PROGRAM_HEADER_BYTES = 56
_SYMBOL_BYTES = 24
_ET_DYN = 3
_EV_CURRENT = 1
_STB_GLOBAL = 1
_STT_FUNC = 2
_PT_LOAD = 1
_PT_DYNAMIC = 2
_PT_GNU_STACK = 0x6474E551
_PF_X = 1
_PF_W = 2
_PF_R = 4
_DT_NULL = 0
_DT_HASH = 4
_DT_STRTAB = 5
_DT_SYMTAB = 6
_DT_STRSZ = 10
_DT_SYMENT = 11
_DT_SONAME = 14


def load_nvml() -> None:
    """Load the driver's NVML library, or the stub if there is no driver."""
    try:
        ctypes.CDLL(SONAME)
    except OSError:
        # Portable builds of Python lack os.memfd_create. The descriptor stays open, because the
        # dynamic loader identifies libraries by path, so this path must not be reused.
        descriptor = ctypes.CDLL(None).memfd_create(SONAME.encode(), 0)
        os.set_inheritable(descriptor, False)
        path = Path(f"/proc/self/fd/{descriptor}")
        path.write_bytes(build_shared_object())
        ctypes.CDLL(str(path))


def build_shared_object() -> bytes:
    """Return a minimal ELF64 library in which all `FUNCTION_NAMES` alias one failing function."""
    architecture = _ARCHITECTURES[platform.machine()]
    string_table = "\0".join(["", SONAME, *FUNCTION_NAMES, ""]).encode()
    dynamic_section = _build_dynamic_section(string_table)
    segments = [
        _Segment(_PT_LOAD, _PF_R | _PF_X, 0, _STRING_TABLE_OFFSET + len(string_table)),
        _Segment(_PT_LOAD, _PF_R | _PF_W, _DYNAMIC_SECTION_OFFSET, len(dynamic_section)),
        _Segment(_PT_DYNAMIC, _PF_R | _PF_W, _DYNAMIC_SECTION_OFFSET, len(dynamic_section)),
        # Without this segment, the dynamic loader makes the stack executable.
        _Segment(_PT_GNU_STACK, _PF_R | _PF_W, 0, 0),
    ]
    contents_by_offset = {
        0: _build_headers(architecture.elf_machine, segments),
        _CODE_OFFSET: architecture.function_code,
        _HASH_TABLE_OFFSET: _build_hash_table(),
        _SYMBOL_TABLE_OFFSET: _build_symbol_table(string_table),
        _STRING_TABLE_OFFSET: string_table,
        _DYNAMIC_SECTION_OFFSET: dynamic_section,
    }

    image = bytearray(_DYNAMIC_SECTION_OFFSET + len(dynamic_section))
    for offset, contents in contents_by_offset.items():
        image[offset : offset + len(contents)] = contents
    return bytes(image)


def _build_headers(elf_machine: int, segments: list[_Segment]) -> bytes:
    """Return the file header, followed by one program header for each segment."""
    headers = _ELF_IDENTIFICATION + struct.pack(
        "<HHIQQQI6H",
        _ET_DYN,  # e_type
        elf_machine,  # e_machine
        _EV_CURRENT,  # e_version
        0,  # e_entry
        _FILE_HEADER_BYTES,  # e_phoff
        0,  # e_shoff
        0,  # e_flags
        _FILE_HEADER_BYTES,  # e_ehsize
        _PROGRAM_HEADER_BYTES,  # e_phentsize
        len(segments),  # e_phnum
        0,  # e_shentsize
        0,  # e_shnum
        0,  # e_shstrndx
    )
    for segment in segments:
        headers += struct.pack(
            "<II6Q",
            segment.segment_type,  # p_type
            segment.permissions,  # p_flags
            segment.offset,  # p_offset
            segment.offset,  # p_vaddr
            segment.offset,  # p_paddr
            segment.size,  # p_filesz
            segment.size,  # p_memsz
            _PAGE_BYTES,  # p_align
        )
    return headers


def _build_symbol_table(string_table: bytes) -> bytes:
    symbol_table = bytes(_SYMBOL_BYTES)  # The first entry is the null symbol.
    for name in FUNCTION_NAMES:
        symbol_table += struct.pack(
            "<IBBHQQ",
            string_table.index(name.encode()),  # st_name
            _STB_GLOBAL << 4 | _STT_FUNC,  # st_info
            0,  # st_other
            1,  # st_shndx: a nonzero index marks the symbol as defined.
            _CODE_OFFSET,  # st_value
            0,  # st_size
        )
    return symbol_table


def _build_hash_table() -> bytes:
    """Return a table with one bucket, whose chain runs from the last symbol to the null symbol."""
    last_symbol_index = len(FUNCTION_NAMES)
    buckets = [last_symbol_index]
    chain = [0, *range(last_symbol_index)]
    words = [len(buckets), len(chain), *buckets, *chain]
    return struct.pack(f"<{len(words)}I", *words)


def _build_dynamic_section(string_table: bytes) -> bytes:
    entries = {
        _DT_SONAME: string_table.index(SONAME.encode()),
        _DT_HASH: _HASH_TABLE_OFFSET,
        _DT_STRTAB: _STRING_TABLE_OFFSET,
        _DT_SYMTAB: _SYMBOL_TABLE_OFFSET,
        _DT_STRSZ: len(string_table),
        _DT_SYMENT: _SYMBOL_BYTES,
        _DT_NULL: 0,
    }
    return b"".join(struct.pack("<qQ", tag, value) for tag, value in entries.items())
