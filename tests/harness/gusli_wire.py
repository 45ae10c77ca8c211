"""Stock Gusli by hand, written from the wire format and not from our crates, so that a test can break any rule."""

import ctypes
import itertools
import mmap
import os
import socket
import struct
import time
from pathlib import Path

BLOCK = 4096
HELLO, REGISTER, UNREGISTER, CLOSE, DIE, LOG, REBOOT = range(0, 14, 2)
UNKNOWN_REPLY, SUBMITTED, COMPLETED = 14, 15, 16
PERMANENT, BAD_PARAMETERS, DEVICE_FAULT = -13, -14, -15
RING_BYTES = 11 * BLOCK
# Where each ring's entries and its lock lie. Head, tail and count follow the lock.
SUBMISSIONS, SUBMISSION_LOCK, COMPLETIONS, COMPLETION_LOCK = 8, 28680, 28696, 40984

libc = ctypes.CDLL(None)
numbers = itertools.count(1)


class Memory:
    """A named file in shared memory, and its mapping."""

    def __init__(self, size, name=None):
        self.name, self.size = name or f"/kt.{os.getpid()}.{next(numbers)}", size
        self.path = Path(f"/dev/shm{self.name}")
        with self.path.open("a+b") as file:
            file.truncate(size)
            self.bytes = mmap.mmap(file.fileno(), size)
        self.address = ctypes.addressof(ctypes.c_char.from_buffer(self.bytes))

    def close(self):
        self.path.unlink(missing_ok=True)
        self.bytes.close()


def message(number, payload=b""):
    return b"tests_" + bytes([0x40 ^ number]) + b"0" + payload.ljust(56, b"\xa5")


def hello(id="11", cookie=b"-", offer=bytes(4)):
    return message(HELLO, struct.pack("8s8s16s4s", cookie, b"by-hand", id.encode(), offer))


def registration(number, name, address, size, index):
    return message(number, struct.pack("<24sQIHH", name.encode(), address, size // BLOCK, index, index != 0xFFFF))


class Wire:
    def __init__(self, address):
        """`address` is a path, or t or u and an IP address."""
        kind, rest = str(address)[0], str(address)[1:]
        family = socket.AF_UNIX if kind == "/" else socket.AF_INET
        self.socket = socket.socket(family, socket.SOCK_DGRAM if kind == "u" else socket.SOCK_STREAM)
        self.socket.settimeout(60)
        self.socket.connect(str(address) if kind == "/" else (rest, 2051))
        self.memories, self.ring = [], None

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.socket.close()
        for memory in self.memories:
            memory.close()

    def allocate(self, size, name=None):
        self.memories.append(Memory(size, name))
        return self.memories[-1]

    def receive(self):
        """The next message that is not a doorbell, as its number and its bytes. None at the end."""
        try:
            while reply := self.socket.recv(64):
                assert len(reply) == 64
                if reply[6] ^ 0x40 != COMPLETED:
                    return reply[6] ^ 0x40, reply
        except ConnectionResetError:
            pass
        return None

    def ask(self, request):
        """Returns the reply, whose number must be the next."""
        self.socket.sendall(request)
        number, reply = self.receive()
        assert number == (request[6] ^ 0x40) + 1
        return reply

    def new_ring(self, name=None):
        self.ring = self.allocate(RING_BYTES, name)
        struct.pack_into("<Q", self.ring.bytes, 0, 0xA8A9AAABACADAEAF)
        for lock in (SUBMISSION_LOCK, COMPLETION_LOCK):
            libc.pthread_spin_init(ctypes.c_void_p(self.ring.address + lock), 1)
            struct.pack_into("<III", self.ring.bytes, lock + 4, 0, 511, 0)
        return registration(REGISTER, self.ring.name, 1, RING_BYTES, 0xFFFF)

    def open(self, id="11", cookie=b"-", size=16 * BLOCK):
        """Says hello, and registers a ring and one buffer."""
        self.description = self.ask(hello(id, cookie))
        self.ask(self.new_ring())
        self.buffer = self.register(self.allocate(size))
        return self

    def register(self, memory, **lies):
        told = {"name": memory.name, "address": memory.address, "size": memory.size, "index": next(numbers) % 0xFFFF}
        memory.registration = told | lies
        assert self.ask(registration(REGISTER, **memory.registration))[40:44] == bytes(4)
        return memory

    def lock(self, lock):
        libc.pthread_spin_lock(ctypes.c_void_p(self.ring.address + lock))
        return struct.unpack_from("<III", self.ring.bytes, lock + 4)

    def unlock(self, lock, *cursors):
        struct.pack_into("<III", self.ring.bytes, lock + 4, *cursors)
        libc.pthread_spin_unlock(ctypes.c_void_p(self.ring.address + lock))

    def submit(self, operation, address, size=BLOCK, offset=0, scatter=False, token=1):
        head, tail, count = self.lock(SUBMISSION_LOCK)
        entry = (address, size, offset, 1, ord(operation), 0, 4 * scatter, 0, token, 1)
        struct.pack_into("<QQQiBBHQQB", self.ring.bytes, SUBMISSIONS + 56 * head, *entry)
        self.unlock(SUBMISSION_LOCK, (head + 1) % 512, tail, count + 1)
        if count == 0:
            self.socket.sendall(message(SUBMITTED))

    def completion(self):
        """The next result, or None if the session ends first. Like the stock client it relies on doorbells."""
        while True:
            head, tail, count = self.lock(COMPLETION_LOCK)
            if count:
                at = COMPLETIONS + 24 * ((tail + 1) % 512)
                _, result, used = struct.unpack_from("<QqB", self.ring.bytes, at)
                self.ring.bytes[at + 16] = 0
                self.unlock(COMPLETION_LOCK, head, (tail + 1) % 512, count - 1)
                assert used == 1
                return result
            self.unlock(COMPLETION_LOCK, head, tail, count)
            try:
                has_ended = not self.socket.recv(64)
            except ConnectionResetError:
                # The target has closed the socket with a doorbell of ours unread.
                has_ended = True
            if has_ended:
                return None

    def run(self, *request, **options):
        self.submit(*request, **options)
        return self.completion()

    def round_trips(self, offset=0):
        data = str(time.time_ns()).encode().ljust(BLOCK, b".")
        self.buffer.bytes[:BLOCK] = data
        results = [self.run(letter, self.buffer.address + at, BLOCK, offset) for letter, at in (("W", 0), ("R", BLOCK))]
        return results == [BLOCK, BLOCK] and self.buffer.bytes[BLOCK : 2 * BLOCK] == data
