"""A listening socket that is passed as systemd passes it. tests/vm/package.py has systemd itself."""

import socket
import threading

import pytest
from harness import SECRET, Target, aio, call, s3_service, wait_until


@pytest.fixture
def held():
    with socket.create_server(("127.0.0.1", 0)) as server:
        yield server


def activated(folder, held, *entries):
    target = Target(folder, entries, ["--state", "state.json"], stdin=held)
    target.wrapper = ["sh", "-c", 'LISTEN_FDS=1 LISTEN_PID=$$ exec "$@" 3<&0 </dev/null', "sh"]
    return target


def test_no_request_fails_across_restarts(folder, held):
    address = f"127.0.0.1:{held.getsockname()[1]}"
    store, user, _any_port = s3_service("Disk0")
    # The listener stands first, and must still wait for the store and the state.
    target = activated(folder, held, call("s3_add_listener", address=address), aio(folder, "Disk0"), store, user)
    target.start().rpc("s3_add_user", name="later", access_key="later", secret_key=SECRET)
    s3 = target.s3("later")
    s3.create_bucket(Bucket="bucket")
    s3.meta.events.register("before-send", lambda request, **_: request.headers.update({"Connection": "close"}))
    outcomes = []
    is_done = threading.Event()

    def put_until_done():
        while not is_done.is_set():
            try:
                outcomes.append(
                    s3.put_object(Bucket="bucket", Key="key", Body=b"")["ResponseMetadata"]["HTTPStatusCode"]
                )
            except Exception as failure:
                outcomes.append(repr(failure))

    putter = threading.Thread(target=put_until_done)
    putter.start()
    try:
        for _ in range(3):
            enough = len(outcomes) + 20
            wait_until(lambda enough=enough: len(outcomes) > enough, "requests")
            target.restart()
    finally:
        is_done.set()
        putter.join()
        target.stop()
    assert set(outcomes) == {200}


def test_a_socket_that_no_listener_takes_is_named(folder, held):
    port = held.getsockname()[1]
    message = activated(folder, held, call("s3_add_listener", address=f"0.0.0.0:{port}")).refusal()
    assert f"systemd listens on 127.0.0.1:{port}, so give ListenStream=" in message
    target = activated(folder, held).start()
    wait_until(lambda: "Kantele is ready" in target.log, "the start")
    target.stop()
    assert f"systemd listens on 127.0.0.1:{port}, but no listener has that address" in target.log
