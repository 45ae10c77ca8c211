"""Tokens from NVIDIA's own libcuobjclient, in a process that has the DC stand-in."""

import ctypes
import functools
import mmap

from .stand_ins import BUILT
from .tokens import HEADER


@functools.cache
def library():
    """The C functions of tests/stand_ins/cuobject.cc."""
    loaded = ctypes.CDLL(str(BUILT / "cuobject.so"))
    pointer = ctypes.c_void_p
    size = ctypes.c_size_t
    flag = ctypes.c_bool
    for name, arguments, result in [
        ("cuobject_is_connected", [], flag),
        ("cuobject_register", [pointer, size], flag),
        ("cuobject_deregister", [pointer], flag),
        ("cuobject_get_token", [pointer, size, size, flag], pointer),
        ("cuobject_put_token", [pointer], flag),
    ]:
        function = getattr(loaded, name)
        function.argtypes = arguments
        function.restype = result
    assert loaded.cuobject_is_connected()
    return loaded


def register(address, size):
    assert library().cuobject_register(address, size)


def deregister(address):
    assert library().cuobject_deregister(address)


def token(address, size, offset, is_put):
    """A token for memory that is registered at the address. It is only text, and holds while the registration does."""
    text = library().cuobject_get_token(address, size, offset, is_put)
    assert text, "cuObject gave no token"
    copy = ctypes.string_at(text).decode()
    assert library().cuobject_put_token(text)
    return copy


class CuObjectWindow:
    """Memory of this process that is registered with NVIDIA's library."""

    def __init__(self, size):
        self.size = size
        self.memory = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
        self.address = ctypes.addressof(ctypes.c_char.from_buffer(self.memory))
        register(self.address, size)

    def token(self, offset=0, size=None):
        """The header that names a window of the memory."""
        size = self.size if size is None else size
        if 0 < size <= self.size - offset:
            return {HEADER: token(self.address, size, offset, is_put=True)}
        # The library names no window that is empty or too long, so one of its tokens is changed.
        address, _size, *rest = token(self.address, 1, offset, is_put=True).split(":")
        return {HEADER: ":".join([address, f"{size:08x}", *rest])}

    def close(self):
        deregister(self.address)
