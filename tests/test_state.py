"""Settings that last: the file of --state, and rotating a key."""

import contextlib
import json
import os
import random
import threading

import pytest
from botocore.exceptions import ClientError
from harness import SECRET, RpcError, Target, aio, call, s3_service, wait_until

STATE = ["--state", "state.json"]
GUEST = call("s3_add_user", name="guest", access_key="guest", secret_key=SECRET)


def settings(target):
    return [target.rpc(f"s3_get_{kind}") for kind in ("users", "keys", "grants", "options")]


def names(target):
    return [user["name"] for user in target.rpc("s3_get_users")]


def refusal_of(s3):
    with pytest.raises(ClientError) as caught:
        s3.list_buckets()
    return caught.value.response["Error"]["Code"]


def after_kill(target):
    target.kill()
    return target.start()


@pytest.fixture
def target(launch, folder):
    grant = call("s3_add_grant", bucket="bucket", user="guest", access="read")
    target = launch(aio(folder, "Disk0"), *s3_service("Disk0"), GUEST, grant, flags=STATE)
    target.s3().create_bucket(Bucket="bucket")
    return target


def test_what_rpcs_have_set_outlives_a_kill_in_a_private_file(target, folder):
    config = target.config.read_bytes()
    (folder / "secret").write_text("from-a-file")
    target.rpc("s3_add_user", name='ä "/', access_key="new", secret_key_file="secret", may_create_buckets=False)
    target.rpc("s3_add_grant", bucket="bucket", user='ä "/', access="write")
    target.rpc("s3_remove_user", name="guest")
    target.rpc("s3_set_options", etag="fast", access_log="access.log")
    before = settings(target)
    assert target.config.read_bytes() == config
    assert (folder / "state.json").stat().st_mode & 0o777 == 0o600
    assert SECRET not in (folder / "state.json").read_text()

    (folder / "secret").unlink()
    assert settings(after_kill(target)) == before
    assert target.s3("new", "from-a-file").put_object(Bucket="bucket", Key="key", Body=b"x")["ETag"].endswith('-1"')
    assert refusal_of(target.s3("guest")) == "InvalidAccessKeyId"
    assert 'user "guest" was removed by RPC, and the state wins' in target.log
    assert "from-a-file" not in target.log + json.dumps(settings(target))


def test_the_state_wins_only_where_an_rpc_has_changed_something(target):
    target.rpc("s3_set_options", domain="by.rpc", idle_timeout_seconds=60)
    target.entries.append(call("s3_set_options", domain="by.config", idle_timeout_seconds=7, region="north"))
    options = after_kill(target).rpc("s3_get_options")
    assert (options["domain"], options["idle_timeout_seconds"], options["region"]) == ("by.rpc", 7, "north")


def test_a_user_who_leaves_the_config_takes_its_keys_and_grants_along(target):
    target.rpc("s3_add_key", user="guest", access_key="spare", secret_key=SECRET)
    target.rpc("s3_add_grant", bucket="other", user="guest", access="write")
    whole_config, target.entries = target.entries, target.entries[:-2]
    assert refusal_of(after_kill(target).s3("spare")) == "InvalidAccessKeyId"
    assert 'access key "spare" is left out' in target.log

    target.entries = whole_config[:-1]
    assert [key["access_key"] for key in after_kill(target).rpc("s3_get_keys")] == ["guest", "main"]
    assert target.rpc("s3_get_grants") == []


def test_a_saved_config_can_replace_the_config_under_a_state(target):
    target.rpc("s3_add_user", name="new", access_key="new", secret_key=SECRET)
    target.rpc("s3_add_key", user="new", access_key="newer", secret_key=SECRET)
    before, saved = settings(target), target.rpc_py("save_config").stdout
    target.write_config = lambda: target.config.write_text(saved)
    assert settings(after_kill(target)) == before
    target.rpc("s3_remove_user", name="new")
    assert names(after_kill(target)) == ["guest", "main"]


def test_a_removal_holds_though_the_config_has_been_saved_since_the_start(target):
    before = settings(target)
    target.rpc("s3_add_user", name="new", access_key="new", secret_key=SECRET)
    target.rpc("s3_add_grant", bucket="bucket", user="guest", access="write")
    saved = target.rpc_py("save_config").stdout
    target.write_config = lambda: target.config.write_text(saved)
    target.rpc("s3_remove_user", name="new")
    target.rpc("s3_add_grant", bucket="bucket", user="guest", access="read")
    assert settings(after_kill(target)) == before


def test_a_kill_among_changes_keeps_every_one_that_was_answered(launch):
    target = launch(flags=STATE)
    answered = []

    def add_users(prefix):
        with contextlib.suppress(AssertionError, OSError):
            for number in range(10_000):
                name = f"{prefix}-{number}"
                target.rpc("s3_add_user", name=name, access_key=name, secret_key=SECRET)
                answered.append(name)

    for seed in range(3):
        enough = len(answered) + random.Random(seed).randrange(5, 30)
        adder = threading.Thread(target=add_users, args=[seed], daemon=True)
        adder.start()
        wait_until(lambda enough=enough: len(answered) >= enough, "some users")
        target.kill()
        kept_for_sure = set(answered)
        target.start()
        assert set(names(target)) >= kept_for_sure


def test_a_change_that_cannot_be_kept_is_refused_and_changes_nothing(target, folder):
    before = settings(target)
    (folder / "state.json.new").mkdir()
    for method, params in [("s3_remove_user", {"name": "guest"}), ("s3_set_options", {"etag": "fast"})]:
        with pytest.raises(RpcError, match="cannot use the state file"):
            target.rpc(method, **params)
    assert settings(target) == before

    (folder / "state.json.new").rmdir()
    target.rpc("s3_set_options", domain="a.test")
    assert names(after_kill(target)) == ["guest", "main"]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("", "state.json is empty"),
        ('{"version": 1,\n"users": {', "state.json:2:"),
        ('{"subsystems": []}', "another kind of file"),
        ('{"version": 2}', "a later release"),
        (f'{{"version": 1, "keys": {{"k": "{SECRET}"}}}}', 'the entry "keys.k" is unknown'),
        ('{"version": 1, "options": {"etags": "md5"}}', 'the entry "etags" is unknown'),
        ('{"version": 1, "options": {"idle_timeout_seconds": 0}}', "--state is refused: idle_timeout_seconds must"),
    ],
)
def test_a_damaged_state_stops_the_start_and_stays_as_it_is(folder, text, expected):
    (folder / "state.json").write_text(text)
    target = Target(folder, [], STATE)
    assert expected in target.refusal()
    assert SECRET not in target.log
    assert (folder / "state.json").read_text() == text


def test_a_state_may_be_edited_and_linked_but_not_shared(launch, folder):
    (folder / "real").write_bytes('\ufeff{"version": 1, // mine\r\n"options": {"etag": "fast",}}'.encode())
    (folder / "state.json").symlink_to("real")
    target = launch(flags=STATE)
    target.rpc("s3_set_options", domain="a.test")
    assert os.readlink(folder / "state.json") == "real"
    assert json.loads((folder / "real").read_text())["options"] == {"domain": "a.test", "etag": "fast"}
    assert "another target is using it" in Target(folder, [], ["--state", "real"], "second").refusal()
    assert "cannot use the state file" in Target(folder, [], ["--state", "missing/state"], "third").refusal()


def test_a_key_is_rotated_with_no_gap_and_no_loss_of_grants(target, folder):
    (folder / "new.key").write_text("new-secret\n")
    target.s3().put_object(Bucket="bucket", Key="key", Body=b"data")
    assert target.rpc_py("s3_add_key", "guest", "guest-2", "--secret-key-file", folder / "new.key").returncode == 0
    for access_key, secret in [("guest", SECRET), ("guest-2", "new-secret")]:
        variables = {"AWS_ACCESS_KEY_ID": access_key, "AWS_SECRET_ACCESS_KEY": secret}
        assert target.client("cp", "s3://bucket/key", "-", variables=variables) == "data"
    assert refusal_of(target.s3("guest-2", SECRET)) == "SignatureDoesNotMatch"

    target.rpc("s3_remove_key", access_key="guest")
    for _ in ("running", "restarted"):
        assert refusal_of(target.s3("guest")) == "InvalidAccessKeyId"
        assert target.s3("guest-2", "new-secret").get_object(Bucket="bucket", Key="key")["Body"].read() == b"data"
        after_kill(target)


def test_the_file_of_a_key_that_the_state_overrules_may_be_deleted(launch, folder):
    for name in ("old", "new"):
        (folder / name).write_text(SECRET)
    store, _user, listener = s3_service("Disk0")
    user = call("s3_add_user", name="main", access_key="old", secret_key_file="old")
    target = launch(aio(folder, "Disk0"), store, listener, user, flags=STATE)
    target.rpc("s3_add_key", user="main", access_key="new", secret_key_file="new")
    saved = target.rpc_py("save_config").stdout
    target.write_config = lambda: target.config.write_text(saved)
    target.rpc("s3_remove_key", access_key="old")
    for name in ("old", "new"):
        (folder / name).unlink()

    killed = target.process
    killed.kill()
    assert target.start().s3("new").list_buckets()["Buckets"] == []
    killed.wait()
    assert refusal_of(target.s3("old", "overruled")) == "InvalidAccessKeyId"
    assert refusal_of(target.s3("new", "overruled")) == "SignatureDoesNotMatch"


def test_mistakes_with_keys_are_named(target):
    for number in range(15):
        target.rpc("s3_add_key", user="guest", access_key=f"key-{number}", secret_key=SECRET)
    for method, params, expected in [
        ("s3_add_key", {"user": "guest", "access_key": "more", "secret_key": "s"}, "16 keys, which is the limit"),
        ("s3_add_key", {"user": "main", "access_key": "guest", "secret_key": "s"}, "already has that access key"),
        ("s3_add_key", {"user": "nobody", "access_key": "more", "secret_key": "s"}, "does not exist"),
        ("s3_remove_key", {"access_key": "main"}, "the last key"),
        ("s3_remove_key", {"access_key": "more"}, "does not exist"),
    ]:
        with pytest.raises(RpcError, match=expected):
            target.rpc(method, **params)
    target.rpc("s3_remove_user", name="guest")
    assert target.rpc("s3_get_keys") == [{"user": "main", "access_key": "main"}]
