"""Where kantele-client finds its endpoint and keys. botocore, given the same, is the judge."""

import http.server
import json
import os
import re
import shutil
import subprocess
import sys
import threading

import pytest
from harness import PROGRAMS, call, malloc, s3_service

# It is given a list of environments and profiles, and sends one request for each.
BOTOCORE = """
import json, os, sys, botocore.session
for environment, profile in json.load(sys.stdin):
    os.environ.clear()
    os.environ.update(environment)
    botocore.session.Session(profile=profile).create_client("s3").create_bucket(Bucket="bucket")
"""
KEYS = "aws_access_key_id = {0}\naws_secret_access_key = secret\n"
PROCESS = """credential_process = echo '{"Version": 1, "AccessKeyId": "process", "SecretAccessKey": "secret"}'\n"""
DEFAULT = "[default]\nendpoint_url = URL/default\n" + KEYS.format("default")
TWO_PROFILES = "".join(f"[profile {name}]\nendpoint_url = URL/{name}\n" + KEYS.format(name) for name in ("one", "two"))
SERVICES = "services = mine\n[services mine]\nsts =\n  endpoint_url = URL/sts\ns3 =\n  endpoint_url = URL/services\n"
KEY_VARIABLES = {"AWS_ACCESS_KEY_ID": "variable", "AWS_SECRET_ACCESS_KEY": "secret"}

# The config file, the credentials file, the variables, --profile; and the endpoint and the key that they mean.
CASES = [
    (DEFAULT + SERVICES, "", {}, None, ("services", "default")),
    (DEFAULT + SERVICES, "", {"AWS_ENDPOINT_URL": "URL/variable"}, None, ("variable", "default")),
    (DEFAULT, "", {"AWS_ENDPOINT_URL": "URL/all", "AWS_ENDPOINT_URL_S3": "URL/s3"}, None, ("s3", "default")),
    (DEFAULT + "sts =\n    endpoint_url = URL/sts\n", "", {}, None, ("default", "default")),
    (DEFAULT + TWO_PROFILES, "", {"AWS_DEFAULT_PROFILE": "one"}, None, ("one", "one")),
    (TWO_PROFILES, "", {"AWS_DEFAULT_PROFILE": "one", "AWS_PROFILE": "two"}, None, ("one", "one")),
    (TWO_PROFILES, "", {"AWS_PROFILE": "one"} | KEY_VARIABLES, None, ("one", "variable")),
    (TWO_PROFILES, "", {"AWS_PROFILE": "one"} | KEY_VARIABLES, "two", ("two", "two")),
    (DEFAULT.replace("\n", "\xa0\r"), "", {}, None, ("default", "default")),
    (DEFAULT.replace(" = ", ": "), "", {}, None, ("default", "default")),
    ('[profile "a b"]\nendpoint_url = URL/one', "[a b]\n" + KEYS.format("saved"), {}, "a b", ("one", "saved")),
    (DEFAULT + PROCESS, "", {}, None, ("default", "process")),
    (DEFAULT + PROCESS, "[default]\n" + KEYS.format("saved"), {}, None, ("default", "saved")),
    (DEFAULT + PROCESS, "", KEY_VARIABLES, None, ("default", "variable")),
    ((DEFAULT + SERVICES).replace("\n", "\r\n  # note\r\n  "), "", {}, None, ("services", "default")),
]


class Endpoints:
    """Servers by name, which note their name and the access key for each request."""

    def __init__(self):
        self.seen = []
        self.running = {}

    def url(self, name):
        seen = self.seen

        class Handler(http.server.BaseHTTPRequestHandler):
            def do_PUT(self):
                seen.append((name, re.search("Credential=([^/]*)", self.headers["Authorization"])[1]))
                self.send_response(200)
                self.send_header("Content-Length", "0")
                self.end_headers()

        if name not in self.running:
            self.running[name] = http.server.HTTPServer(("127.0.0.1", 0), Handler)
            threading.Thread(target=self.running[name].serve_forever, args=[0.01]).start()
        return f"http://127.0.0.1:{self.running[name].server_port}"

    def close(self):
        for server in self.running.values():
            server.shutdown()
            server.server_close()


@pytest.fixture
def server(closing):
    return closing(Endpoints())


def run(*arguments, **environment):
    environment["PATH"] = os.environ["PATH"]
    return subprocess.run([PROGRAMS / "kantele-client", *arguments], env=environment, capture_output=True, text=True)


def write_settings(home, config, credentials=""):
    (home / ".aws").mkdir(parents=True, exist_ok=True)
    (home / ".aws/config").write_text(config)
    (home / ".aws/credentials").write_text(credentials)


def test_the_endpoint_and_the_keys_are_those_that_botocore_picks(server, folder):
    def with_urls(text):
        return re.sub(r"URL/(\w+)", lambda found: server.url(found[1]), text)

    runs = []
    for number, (config, credentials, variables, profile, _) in enumerate(CASES):
        write_settings(folder / str(number), with_urls(config), credentials)
        environment = {name: with_urls(value) for name, value in variables.items()}
        environment |= {"HOME": str(folder / str(number)), "AWS_EC2_METADATA_DISABLED": "true"}
        runs.append((environment | {"PATH": os.environ["PATH"]}, profile))
        done = run("mb", "bucket", *(["--profile", profile] if profile else []), **environment)
        assert done.returncode == 0, (number, done.stderr)
    subprocess.run([sys.executable, "-c", BOTOCORE], input=json.dumps(runs), text=True, check=True)
    assert server.seen == [case[-1] for case in CASES] * 2


def test_a_flag_comes_first_and_mistakes_in_the_files_are_named(server, folder):
    home = {"HOME": str(folder)}
    write_settings(folder, "\ufeff" + DEFAULT)
    assert run("--endpoint-url", server.url("flag"), "mb", "bucket", **home).returncode == 0
    assert server.seen == [("flag", "default")]
    assert "there is no [profile typo] in ~/.aws/config" in run("ls", "--profile", "typo", **home).stderr

    write_settings(folder, DEFAULT + "services = typo")
    assert "names [services typo], which is not in" in run("ls", **home).stderr
    write_settings(folder, DEFAULT + "region = nörth")
    assert 'the region "nörth" is not ASCII' in run("ls", "--endpoint-url", server.url("flag"), **home).stderr
    write_settings(folder, "[default]\nendpoint_url\n")
    assert "~/.aws/config on line 2" in run("ls", **home).stderr
    assert run("mb", "bucket", AWS_ENDPOINT_URL=server.url("variable"), **KEY_VARIABLES, **home).returncode == 0
    for command, expected in [
        ("false hush", "has failed"),
        ("echo hush", "not printed JSON"),
        ("/none hush", "cannot"),
    ]:
        write_settings(folder, DEFAULT + f"credential_process = {command}")
        errors = run("ls", **home).stderr
        assert errors.startswith("kantele-client: credential_process: ")
        assert expected in errors and "hush" not in errors


@pytest.mark.skipif(os.getuid() != 0, reason="it needs root to become another user")
def test_a_user_who_may_not_open_the_shared_memory_socket_is_told(launch, folder):
    target = launch(malloc("Ram"), *s3_service("Ram"), call("s3_add_shm_listener", socket="s3.sock", socket_mode="600"))
    target.client("mb", "bucket")
    folder.chmod(0o755)
    command = [shutil.copy(PROGRAMS / "kantele-client", folder), "cp", "-", "s3://bucket/key"]
    done = subprocess.run(command, env=target.environment(), user="nobody", input="", capture_output=True, text=True)
    assert "by http" in done.stdout
    assert "shared-memory socket" in done.stderr and "Permission denied" in done.stderr
