"""Copy into a large batch past the processor's cache, which saves reading each line before it is overwritten.

glibc does so only for one copy of many megabytes, and a running process can't be told otherwise. Neither NumPy
nor torch does at all. So the loop stands here, assembled, and surefeed needs no compiler. Where it can't run,
`memmove` does the same work.
"""

import ctypes
import functools
import mmap
import os
from collections.abc import Callable

from surefeed._base import memory, system

Copy = Callable[[int, int, int], object]  # target, source, size: as for memcpy

BATCH_BYTES = 2 << 20  # a smaller batch may still be in the cache when the loop reads it
_LEAST_BYTES = 128  # what the routine needs: up to 63 bytes to reach a line, and one line
_X86_64 = (  # rdi: target, rsi: source, rdx: size
    ("f30f1efa", "endbr64"),
    ("89f9 f7d9 83e13f", "mov ecx, edi; neg ecx; and ecx, 63"),
    ("4829ca f3a4", "sub rdx, rcx; rep movsb"),
    ("0f1006 0f104e10", "1: movups xmm0, [rsi]; movups xmm1, [rsi+16]"),
    ("0f105620 0f105e30", "movups xmm2, [rsi+32]; movups xmm3, [rsi+48]"),
    ("0f2b07 0f2b4f10", "movntps [rdi], xmm0; movntps [rdi+16], xmm1"),
    ("0f2b5720 0f2b5f30", "movntps [rdi+32], xmm2; movntps [rdi+48], xmm3"),
    ("4883c640 4883c740", "add rsi, 64; add rdi, 64"),
    ("4883ea40 4883fa40 73d0", "sub rdx, 64; cmp rdx, 64; jae 1b"),
    ("89d1 f3a4", "mov ecx, edx; rep movsb"),
    ("0faef8 c3", "sfence; ret"),
)


@functools.cache
def _routine() -> Copy | None:
    if not system.abilities().linux_calls or os.uname().machine != "x86_64" or ctypes.sizeof(ctypes.c_void_p) != 8:
        return None
    code, page = bytes.fromhex("".join(each for each, _ in _X86_64)), memory.Mapping(-1, mmap.PAGESIZE, shared=False)
    ctypes.memmove(page.address, code, len(code))
    if memory.libc().mprotect(page.address, page.size, mmap.PROT_READ | mmap.PROT_EXEC):
        return None  # a security policy forbids it
    address, page.address = page.address, 0  # it stays mapped
    # It keeps the GIL: to hand that over for each row would cost more than the copy.
    return ctypes.PYFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t)(address)


def copier(batch_bytes: int, least_bytes: int) -> Copy:
    """For parts of at least `least_bytes`, which do not overlap their batch."""
    is_worth = batch_bytes >= BATCH_BYTES and least_bytes >= _LEAST_BYTES
    return (is_worth and _routine()) or ctypes.memmove
