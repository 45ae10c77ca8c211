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
PORT = 2051

# The numbers of the messages. A reply has the number after that of its request.
HELLO, REGISTER, UNREGISTER, CLOSE, DIE, LOG, REBOOT = range(0, 14, 2)
UNKNOWN_REPLY = 14
SUBMITTED = 15
COMPLETED = 16
MESSAGE_BYTES = 64
RING_INDEX = 0xFFFF

# The results of requests that fail.
PERMANENT = -13
BAD_PARAMETERS = -14

RING_BYTES = 11 * BLOCK
RING_MAGIC = 0xA8A9AAABACADAEAF
SCATTER_MAGIC = 0x6F696D6D
SCATTER_FLAG = 4
SLOTS = 512
SUBMISSION_BYTES = 56
COMPLETION_BYTES = 24
# Where each ring's entries and its lock lie. Head, tail and count follow the lock.
SUBMISSIONS = 8
SUBMISSION_LOCK = 28680
COMPLETIONS = 28696
COMPLETION_LOCK = 40984

libc = ctypes.CDLL(None)
numbers = itertools.count(1)


class Memory:
    """A named file in shared memory, and its mapping."""

    def __init__(self, size, name=None):
        self.name = name or f"/kt.{os.getpid()}.{next(numbers)}"
        self.size = size
        self.path = Path(f"/dev/shm{self.name}")
        with self.path.open("a+b") as file:
            file.truncate(size)
            self.bytes = mmap.mmap(file.fileno(), size)
        self.address = ctypes.addressof(ctypes.c_char.from_buffer(self.bytes))

    def close(self):
        self.path.unlink(missing_ok=True)
        self.bytes.close()


def message(number, payload=b""):
    """A control message. Its tag is none that Gusli knows, and its unused bytes are garbage, as they may be."""
    return b"tests_" + bytes([0x40 ^ number]) + b"0" + payload.ljust(56, b"\xa5")


def number_of(message):
    return message[6] ^ 0x40


def hello(id="11", cookie=b"-", offer=bytes(4)):
    return message(HELLO, struct.pack("8s8s16s4s", cookie, b"by-hand", id.encode(), offer))


def registration(number, name, address, size, index):
    """A message that registers memory, or unregisters it."""
    is_data = index != RING_INDEX
    return message(number, struct.pack("<24sQIHH", name.encode(), address, size // BLOCK, index, is_data))


def is_accepted(reply):
    """Whether the reply to a registration has the result 0."""
    return reply[40:44] == bytes(4)


def scatter_list(ranges, count=None, magic=SCATTER_MAGIC):
    """A list of ranges, each (address, bytes, device offset). Its header may lie."""
    header = struct.pack("<II", len(ranges) if count is None else count, magic)
    return header + b"".join(struct.pack("<3Q", *entry) for entry in ranges)


def connect(address):
    """Connects to a path, or to t or u and an IP address."""
    if address.startswith("/"):
        connection = socket.socket(socket.AF_UNIX)
        place = address
    else:
        connection = socket.socket(type=socket.SOCK_DGRAM if address.startswith("u") else socket.SOCK_STREAM)
        place = (address[1:], PORT)
    connection.settimeout(60)
    connection.connect(place)
    return connection


class Wire:
    """One connection, and the memory that it has allocated."""

    def __init__(self, address):
        self.socket = connect(str(address))
        self.memories = []
        self.ring = None

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.socket.close()
        for memory in self.memories:
            memory.close()

    def allocate(self, size, name=None):
        memory = Memory(size, name)
        self.memories.append(memory)
        return memory

    def receive_any(self):
        """The next message, or no bytes at the connection's end."""
        try:
            return self.socket.recv(MESSAGE_BYTES)
        except ConnectionResetError:
            # The target has closed the socket with a message of ours unread.
            return b""

    def receive(self):
        """The next message that is not a doorbell, as its number and its bytes. None at the connection's end."""
        while reply := self.receive_any():
            assert len(reply) == MESSAGE_BYTES
            if number_of(reply) != COMPLETED:
                return number_of(reply), reply
        return None

    def ask(self, request):
        """Sends a message, and returns its reply."""
        self.socket.sendall(request)
        number, reply = self.receive()
        assert number == number_of(request) + 1
        return reply

    def new_ring(self, name=None):
        """Makes empty rings, and returns the message that would register them."""
        self.ring = self.allocate(RING_BYTES, name)
        struct.pack_into("<Q", self.ring.bytes, 0, RING_MAGIC)
        process_shared = 1
        for lock in (SUBMISSION_LOCK, COMPLETION_LOCK):
            libc.pthread_spin_init(ctypes.c_void_p(self.ring.address + lock), process_shared)
            struct.pack_into("<III", self.ring.bytes, lock + 4, 0, SLOTS - 1, 0)
        dummy_address = 1
        return registration(REGISTER, self.ring.name, dummy_address, RING_BYTES, RING_INDEX)

    def open(self, id="11", cookie=b"-", size=16 * BLOCK):
        """Says hello, and registers a ring and one buffer."""
        self.description = self.ask(hello(id, cookie))
        self.ask(self.new_ring())
        self.buffer = self.register(self.allocate(size))
        return self

    def register(self, memory, **lies):
        """Registers a buffer. A keyword replaces the truth about its name, address, size or index."""
        index = next(numbers) % RING_INDEX
        truth = {"name": memory.name, "address": memory.address, "size": memory.size, "index": index}
        memory.registration = truth | lies
        assert is_accepted(self.ask(registration(REGISTER, **memory.registration)))
        return memory

    def lock(self, lock):
        """Locks a ring, and returns its head, tail and count."""
        libc.pthread_spin_lock(ctypes.c_void_p(self.ring.address + lock))
        return struct.unpack_from("<III", self.ring.bytes, lock + 4)

    def unlock(self, lock, head, tail, count):
        struct.pack_into("<III", self.ring.bytes, lock + 4, head, tail, count)
        libc.pthread_spin_unlock(ctypes.c_void_p(self.ring.address + lock))

    def submit(self, operation, address, size=BLOCK, offset=0, scatter=False, token=1):
        head, tail, count = self.lock(SUBMISSION_LOCK)
        slot = SUBMISSIONS + SUBMISSION_BYTES * head
        descriptor = 1
        priority = 0
        flags = SCATTER_FLAG if scatter else 0
        is_used = 1
        entry = (address, size, offset, descriptor, ord(operation), priority, flags, 0, token, is_used)
        struct.pack_into("<QQQiBBHQQB", self.ring.bytes, slot, *entry)
        self.unlock(SUBMISSION_LOCK, (head + 1) % SLOTS, tail, count + 1)
        if count == 0:
            self.socket.sendall(message(SUBMITTED))

    def pop_completion(self):
        """The result of the oldest completion in the ring, or None if the ring is empty."""
        head, tail, count = self.lock(COMPLETION_LOCK)
        if count == 0:
            self.unlock(COMPLETION_LOCK, head, tail, count)
            return None
        tail = (tail + 1) % SLOTS
        slot = COMPLETIONS + COMPLETION_BYTES * tail
        _token, result, is_used = struct.unpack_from("<QqB", self.ring.bytes, slot)
        self.ring.bytes[slot + 16] = 0
        self.unlock(COMPLETION_LOCK, head, tail, count - 1)
        assert is_used == 1
        return result

    def completion(self):
        """The next result, or None if the session ends without one. Like the stock client it relies on doorbells."""
        while (result := self.pop_completion()) is None:
            if not self.receive_any():
                return self.pop_completion()
        return result

    def run(self, *request, **options):
        """Submits a request, and returns its result."""
        self.submit(*request, **options)
        return self.completion()

    def round_trips(self, offset=0):
        """Whether a block can be written and read back."""
        data = str(time.time_ns()).encode().ljust(BLOCK, b".")
        self.buffer.bytes[:BLOCK] = data
        written = self.run("W", self.buffer.address, BLOCK, offset)
        read = self.run("R", self.buffer.address + BLOCK, BLOCK, offset)
        return written == read == BLOCK and self.buffer.bytes[BLOCK : 2 * BLOCK] == data
