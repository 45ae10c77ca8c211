"""Lifecycle rules: their API, their headers, and what they delete."""

import time
from datetime import UTC, datetime, timedelta
from email.utils import format_datetime

import pytest
from harness import SECRET, RpcError, aio, call, malloc, needs, s3_service, wait_until
from harness.raw_s3 import outcome
from harness.s3 import Bucket, bucket_status, error_code, fixtures, rule
from harness.target import FakeClock

target, bucket = fixtures()
LONG_AGO = {"Date": datetime(2020, 1, 1, tzinfo=UTC)}
SHORT_DAYS = call("s3_set_options", lifecycle_day_seconds=1)
TAG = {"Key": "kind", "Value": "<scratch>"}


def test_rules_come_back_as_they_were_put_and_leave_other_settings_alone(target, bucket):
    target.rpc("s3_set_bucket", bucket=bucket.name, quota_bytes=5)
    conditions = {"Prefix": " ä/", "Tags": [TAG], "ObjectSizeGreaterThan": 1, "ObjectSizeLessThan": 2**40}
    rules = [
        rule(ID='"<é>"', Filter={"And": conditions}, Expiration={"Days": 3}),
        rule(ID="bare", Prefix="", Status="Disabled", Expiration=LONG_AGO),
        rule(ID="tag", Filter={"Tag": TAG}, NoncurrentVersionExpiration={"NoncurrentDays": 1}),
        rule(ID="rule-1", Expiration={"ExpiredObjectDeleteMarker": True}),
        rule(Filter={"Prefix": "a"}, AbortIncompleteMultipartUpload={"DaysAfterInitiation": 7}),
    ]
    bucket.set_rules(*rules)
    rules[-1]["ID"] = "rule-2"
    assert bucket.get_bucket_lifecycle_configuration()["Rules"] == rules

    most = [rule(ID=str(number), Prefix=f"{number}/", Expiration={"Days": 1}) for number in range(1000)]
    bucket.set_rules(*most)
    assert bucket.get_bucket_lifecycle_configuration()["Rules"] == most
    assert error_code(bucket.set_rules, *most, rules[0]) == "MalformedXML"

    bucket.delete_bucket_lifecycle()
    assert error_code(bucket.get_bucket_lifecycle_configuration) == "NoSuchLifecycleConfiguration"
    assert bucket_status(target, bucket.name)["quota_bytes"] == 5


DAYS = "<Expiration><Days>1</Days></Expiration>"
ABORT = "<AbortIncompleteMultipartUpload><DaysAfterInitiation>1</DaysAfterInitiation></AbortIncompleteMultipartUpload>"


@pytest.mark.parametrize(
    ("contents", "code"),
    [
        (f"{DAYS}<Transition><Days>1</Days><StorageClass>GLACIER</StorageClass></Transition>", "NotImplemented"),
        (f"{DAYS}<NoncurrentVersionTransition/>", "NotImplemented"),
        ("", "InvalidRequest"),
        ("<Expiration><Days>0</Days></Expiration>", "InvalidArgument"),
        ("<Expiration><Date>2030-01-01T12:00:00Z</Date></Expiration>", "InvalidArgument"),
        ("<Expiration><Days>1</Days><Date>2030-01-01T00:00:00Z</Date></Expiration>", "MalformedXML"),
        (f"{DAYS}<ID>{'i' * 256}</ID>", "InvalidArgument"),
        (f"{ABORT}<Filter><ObjectSizeLessThan>1</ObjectSizeLessThan></Filter>", "InvalidRequest"),
        # To pass over any of these would delete more than was meant.
        (f"{DAYS}<Filter><prefix>a</prefix></Filter>", "MalformedXML"),
        (f"{DAYS}<Filter>a/</Filter>", "MalformedXML"),
        (f"{DAYS}<Filtre><Prefix>a</Prefix></Filtre>", "MalformedXML"),
        (f"{DAYS}<Filter><And><And><Prefix>a</Prefix></And></And></Filter>", "MalformedXML"),
        (f"{DAYS}<Filter><Prefix>a</Prefix><And><Prefix>b</Prefix></And></Filter>", "MalformedXML"),
        (f"{DAYS}<Prefix>a</Prefix><Filter/>", "MalformedXML"),
    ],
)
def test_a_rule_that_cannot_be_followed_is_refused(target, bucket, contents, code):
    document = f"<LifecycleConfiguration><Rule><Status>Enabled</Status>{contents}</Rule></LifecycleConfiguration>"
    assert code == outcome(target, "PUT", f"/{bucket.name}?lifecycle", body=document.encode())
    assert error_code(bucket.get_bucket_lifecycle_configuration) == "NoSuchLifecycleConfiguration"


def test_only_the_owner_sets_rules(target, bucket):
    target.rpc("s3_add_user", name="writer", access_key="writer", secret_key=SECRET)
    target.rpc("s3_add_grant", bucket=bucket.name, user="writer", access="write")
    theirs = Bucket(target.s3("writer"), bucket.name)
    assert error_code(theirs.set_rules, rule(Expiration=LONG_AGO)) == "AccessDenied"
    assert error_code(theirs.delete_bucket_lifecycle) == "AccessDenied"


def test_answers_say_when_an_object_expires_and_when_an_upload_is_aborted(bucket):
    bucket.set_rules(
        rule(
            ID="late", Prefix="tmp/", Expiration={"Days": 9}, AbortIncompleteMultipartUpload={"DaysAfterInitiation": 1}
        ),
        rule(ID='soon "é"', Filter={"Tag": {"Key": "a", "Value": "b"}}, Expiration={"Days": 2}),
    )

    def expected(key, days, rule_id):
        written = bucket.head_object(Key=key)["LastModified"].astimezone(UTC)
        midnight = written.replace(hour=0, minute=0, second=0) + timedelta(days=days + 1)
        return f'expiry-date="{format_datetime(midnight, usegmt=True)}", rule-id="{rule_id}"'

    assert "Expiration" not in bucket.put("lasting")
    assert bucket.put("tmp/tagged", Tagging="a=b")["Expiration"] == expected("tmp/tagged", 2, "soon%20%22%C3%A9%22")
    copied = bucket.copy_object(Key="tmp/copy", CopySource=f"{bucket.name}/lasting")
    for answer in (copied, bucket.head_object(Key="tmp/copy"), bucket.get_object(Key="tmp/copy")):
        assert answer["Expiration"] == expected("tmp/copy", 9, "late")
    upload = bucket.begin("tmp/joined", b"part")
    parts = upload.list_parts()
    assert parts["AbortRuleId"] == "late" and 1 < (parts["AbortDate"] - datetime.now(UTC)) / timedelta(days=1) <= 2
    assert upload.complete()["Expiration"] == expected("tmp/joined", 9, "late")


def test_conditions_beside_an_and_count_as_within_it(bucket):
    inner = {"Prefix": "a", "Tags": [{"Key": "b", "Value": "c"}], "ObjectSizeLessThan": 9}
    outer = {"Prefix": "a/", "Tag": TAG, "ObjectSizeLessThan": 20}
    bucket.set_rules(rule(Filter=outer | {"And": inner}, Expiration={"Days": 1}))
    (stored,) = bucket.get_bucket_lifecycle_configuration()["Rules"]
    assert stored["Filter"] == {"And": {"Prefix": "a/", "Tags": [TAG, *inner["Tags"]], "ObjectSizeLessThan": 9}}


def test_rules_delete_what_is_due_and_short_days_leave_older_buckets_alone(launch):
    target = launch(malloc("Ram"), *s3_service("Ram"))
    older = Bucket(target.s3())
    older.put("key")
    older.set_rules(rule(Expiration={"Days": 1}))
    target.rpc("s3_set_options", lifecycle_day_seconds=1)
    bucket = Bucket(target.s3())
    lasting = ["disabled/a", "future/a", "later/a", "size/10", "size/12", "tag/other", "tmp"]
    for key in [*lasting, "date/a", "size/11", "tag/scratch", *(f"tmp/{number}" for number in range(300))]:
        size = int(key[5:]) if key.startswith("size/") else 0
        bucket.put(key, bytes(size), Tagging=f"kind={key[4:]}" if key.startswith("tag/") else "")
    bucket.begin("tmp/upload", b"part")
    bucket.begin("lasting upload")
    sizes = {"Prefix": "size/", "ObjectSizeGreaterThan": 10, "ObjectSizeLessThan": 12}
    bucket.set_rules(
        rule(Prefix="tmp/", Expiration={"Days": 1}, AbortIncompleteMultipartUpload={"DaysAfterInitiation": 1}),
        rule(Prefix="later/", Expiration={"Days": 1000}),
        rule(Prefix="date/", Expiration=LONG_AGO),
        rule(Prefix="future/", Expiration={"Date": datetime(2200, 1, 1)}),
        rule(Prefix="disabled/", Status="Disabled", Expiration=LONG_AGO),
        rule(Filter={"And": sizes}, Expiration={"Days": 1}),
        rule(Filter={"Tag": {"Key": "kind", "Value": "scratch"}}, Expiration={"Days": 1}),
    )
    wait_until(lambda: len(bucket.stored_keys()) <= len(lasting), "the expiry")
    assert bucket.stored_keys() == lasting
    wait_until(lambda: len(bucket.list_multipart_uploads()["Uploads"]) == 1, "the abort")
    assert bucket.list_multipart_uploads()["Uploads"][0]["Key"] == "lasting upload"
    assert older.stored_keys() == ["key"]


@pytest.mark.parametrize("seconds", [0, 86401])
def test_a_day_can_only_be_shortened(target, seconds):
    with pytest.raises(RpcError, match="from 1 to 86400"):
        target.rpc("s3_set_options", lifecycle_day_seconds=seconds)


def test_a_rule_that_is_due_acts_within_a_minute_with_the_usual_settings(bucket):
    bucket.put("key")
    bucket.set_rules(rule(Expiration=LONG_AGO))
    wait_until(lambda: bucket.stored_keys() == [], "the expiry", seconds=60)


@needs.plain_build
def test_a_clock_that_jumps_ahead_deletes_nothing_early(launch, folder):
    clock = FakeClock(folder)
    target = launch(malloc("Ram"), SHORT_DAYS, *s3_service("Ram"), env=clock.environment)
    bucket = Bucket(target.s3())
    for key in ("date", "days", "due"):
        bucket.put(key)
    bucket.begin("days")
    in_three_days = datetime.now(UTC).replace(hour=0, minute=0, second=0, microsecond=0) + timedelta(days=3)
    bucket.set_rules(
        rule(Prefix="date", Expiration={"Date": in_three_days}),
        rule(Prefix="days", Expiration={"Days": 600}, AbortIncompleteMultipartUpload={"DaysAfterInitiation": 600}),
        rule(Prefix="due", Expiration={"Days": 3}),
    )
    clock.set("+8d")
    began = time.monotonic()
    wait_until(lambda: "lifecycle rules have deleted 1 of the objects" in target.log, "the sweep")
    assert time.monotonic() - began > 2 and "the clock has jumped" in target.log
    clock.set("+0")
    assert bucket.stored_keys() == ["date", "days"]
    assert len(bucket.list_multipart_uploads()["Uploads"]) == 1


@needs.plain_build
def test_rules_act_after_a_crash_and_a_downtime_but_rest_if_the_clock_was_seen_to_jump(launch, folder):
    clock = FakeClock(folder)
    frequent_sweeps = call("s3_set_options", upload_expiry_seconds=1)
    target = launch(aio(folder, "Disk"), frequent_sweeps, *s3_service("Disk"), env=clock.environment)
    bucket = Bucket(target.s3())
    for key in ("long", "short"):
        bucket.put(key)
    bucket.set_rules(rule(Prefix="long", Expiration={"Days": 30}), rule(Prefix="short", Expiration={"Days": 1}))

    def objects():
        return bucket_status(target, bucket.name)["objects"]

    target.kill()
    clock.set("+3d")
    target.start()
    wait_until(lambda: objects() == 1, "the expiry")

    clock.set("+365d")
    wait_until(lambda: "rest for the first day after a start" in target.log, "the jump to be stored")
    target.kill()
    target.start()
    # Several sweeps pass.
    time.sleep(4)
    clock.set("+0")
    bucket = Bucket(target.s3(), bucket.name)
    assert bucket.stored_keys() == ["long"]
    bucket.set_rules(rule(Expiration=LONG_AGO))
    wait_until(lambda: objects() == 0, "the new rule to act")
