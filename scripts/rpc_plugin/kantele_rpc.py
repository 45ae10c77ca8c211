"""Kantele's methods, as a plugin for SPDK's rpc.py. Each parameter has the name that it has in the JSON config."""

import argparse
import contextlib
import json
import os
import re
import sys
from dataclasses import dataclass
from fractions import Fraction
from functools import partial
from typing import Any


@dataclass(frozen=True)
class Parameter:
    """A parameter of an RPC method. A required one is a positional argument, and any other is a flag."""

    name: str
    is_required: bool
    # Keywords for argparse's add_argument.
    settings: dict[str, Any]

    @property
    def destination(self) -> str:
        """Where argparse puts the value. It has a prefix, since rpc.py's own options (such as its port) are there."""
        return "kantele_" + self.name

    def add_to(self, parser: argparse.ArgumentParser) -> None:
        settings: dict[str, Any] = {"dest": self.destination} | self.settings
        # The help shows a list of choices as it is, and no value for a switch.
        if "choices" not in settings and "const" not in settings:
            settings["metavar"] = self.name.upper()
        if self.is_required:
            parser.add_argument(**settings)
        else:
            parser.add_argument("--" + self.name.replace("_", "-"), **settings)


def required(name: str, text: str, **settings: Any) -> Parameter:
    return Parameter(name, is_required=True, settings={"help": text, **settings})


def optional(name: str, text: str, **settings: Any) -> Parameter:
    return Parameter(name, is_required=False, settings={"help": text, **settings})


def switch(name: str, text: str) -> Parameter:
    """A flag without a value. The parameter is true if the flag is given, and is left out otherwise."""
    return optional(name, text, action="store_const", const=True)


def true_or_false(text: str) -> bool:
    """argparse shows this function's name when it refuses a value."""
    return bool(["false", "true"].index(text.lower()))


def truth(name: str, text: str) -> Parameter:
    """A flag that takes true or false, and alone means true."""
    return optional(name, f"true or false: {text}", type=true_or_false, nargs="?", const=True, metavar="BOOLEAN")


def number(text: str) -> int:
    """An integer in decimal, or in hex after 0x."""
    return int(text, 0)


def size(text: str) -> int:
    """A number of bytes, as kantele-client takes it: 4096, 8Mi or 1.5G, in powers of 1024."""
    found = re.fullmatch(r"([\d.]+) ?([kmgt])i?b?", text.lower())
    if not found:
        return int(text)
    return int(Fraction(found[1]) * (1 << 10 * ("kmgt".index(found[2]) + 1)))


def path(text: str) -> str:
    """An absolute path, since the target may run in another directory."""
    return os.path.abspath(text)


def optional_path(text: str) -> str:
    """A path, or the empty text that stands for no file."""
    return path(text) if text else ""


UNSAFE_MIRROR = switch("allow_unsafe_mirror", "format a raid1 although it has no superblock")
SHARD = optional("shard", "in a cluster, which store is meant (default: the only one that is open here)")
STORE = [
    required("bdev_names", "all of the store's bdevs, in any order", nargs="+"),
    switch("create_if_blank", "format the bdevs that are blank"),
    UNSAFE_MIRROR,
    optional("max_objects", "limit on objects, buckets, uploads and parts", type=int),
    optional("index_memory_mib", "limit on the index's RAM (default: from the usable memory)", type=int),
]
KEY = [
    required("access_key", "the access key id"),
    optional("secret_key", "the secret; other local users can see a command line, so prefer the file"),
    optional("secret_key_file", "a file that holds the secret", type=path),
]

# For each method, its summary and its parameters.
METHODS: dict[str, tuple[str, list[Parameter]]] = {
    "gusli_create_export": (
        "Serve a bdev to local processes over Gusli",
        [
            required("id", "what clients ask for; up to 16 characters, and a decimal number for NIXL"),
            required("bdev_name", "the bdev to serve"),
            required("socket", "path of the Unix socket; exports may share one", type=path),
            optional("cookie", "what clients must present (default: any is accepted)"),
            switch("read_only", "refuse writes"),
            switch("write_back", "complete writes without waiting for a flush"),
            optional(
                "allowed_uids", "users that may connect (default: any that can open the socket)", type=int, nargs="+"
            ),
            optional("socket_mode", "permissions of a new socket, in octal (default: as the umask has it)"),
            optional("tcp_address", "also listen on this loopback IP address, on Gusli's TCP port"),
            optional("udp_address", "also listen on this loopback IP address, on Gusli's UDP port"),
        ],
    ),
    "gusli_delete_export": ("End an export's sessions, and remove it", [required("id", "the export")]),
    "gusli_get_exports": ("List the Gusli exports, with their counters", []),
    "gusli_get_sessions": ("List the connected Gusli clients", []),
    "gusli_end_session": ("Disconnect a Gusli client", [required("id", "the session", type=int)]),
    "s3_open_store": (
        "Open the object store",
        [
            *STORE,
            switch("salvage", "open a damaged store read-only"),
            switch("takeover", "shut out another machine that has the store open"),
        ],
    ),
    "s3_close_store": ("Close the object store", []),
    "s3_get_store": ("Show the store's space, objects and warnings", [SHARD]),
    "s3_grow_store": ("Add a blank bdev to the open store", [required("bdev_name", "the bdev"), UNSAFE_MIRROR, SHARD]),
    "s3_start_scrub": ("Start reading every object, to find damage", [SHARD]),
    "s3_stop_scrub": ("Stop the scrub", [SHARD]),
    "s3_get_scrub": ("Show the scrub's progress, and the damaged objects", [SHARD]),
    "s3_join_cluster": (
        "Join a cluster of targets, which is made if it does not exist",
        [
            required("etcd", "the URLs of etcd's members", nargs="+"),
            required("cluster", "the cluster's name"),
            required("address", "this target's S3 URL, as the others reach it"),
            optional("lease_seconds", "how long a silent target keeps its shards (default: 8)", type=int),
            optional("etcd_user", "the user to log in to etcd as"),
            optional("etcd_password_file", "a file that holds that user's password", type=path),
            optional("etcd_ca_cert", "certificates to trust for etcd (default: the system's)", type=path),
            optional("etcd_cert", "this target's certificate towards etcd, in PEM form", type=path),
            optional("etcd_key", "its private key in PEM form", type=path),
            optional("address_ca_cert", "certificates to trust for targets (default: the system's)", type=path),
        ],
    ),
    "s3_leave_cluster": ("Hand over or close this target's shards, and leave the cluster", []),
    "s3_get_cluster": ("Show the cluster's targets and shards, and this target's lease", []),
    "s3_add_shard": (
        "Make this target ready to own a shard, and open the shard if it has no owner",
        [
            required("name", "the shard's name, which is the same on every target and never changes"),
            *STORE,
            switch("standby", "leave the shard to other targets for the first 30 s"),
            switch("takeover", "open it although its last owner, which you have stopped, cannot be shut out"),
        ],
    ),
    "s3_remove_shard": (
        "Hand over or close a shard, and stop being ready to own it",
        [required("name", "the shard"), switch("forget", "give up the store of a shard that no target has")],
    ),
    "s3_get_shards": ("List the cluster's shards, with their owners", []),
    "s3_hand_over_shard": (
        "Move a shard of this target's to another, and lose no request",
        [required("name", "the shard"), optional("to", "that target's address (default: the least busy one)")],
    ),
    "s3_set_bucket": (
        "Set a bucket's quota, or make it a cache; what is left out stays as it is",
        [
            required("bucket", "the bucket"),
            optional("quota_bytes", "the most that its objects and parts may have, as 1.5T; 0 for no limit", type=size),
            truth("cache", "evict its objects when it or the store lacks room"),
            optional("owner", "create the bucket for this user, if it does not exist"),
        ],
    ),
    "s3_get_buckets": ("List the buckets, with what they hold and their settings", []),
    "s3_add_user": (
        "Add an S3 user",
        [
            required("name", "owns the buckets that the user creates"),
            *KEY,
            truth("may_create_buckets", "let the user create buckets (default: true)"),
        ],
    ),
    "s3_remove_user": ("Remove an S3 user, its keys and its grants; its buckets stay", [required("name", "the user")]),
    "s3_get_users": ("List the S3 users, without their secrets", []),
    "s3_add_key": ("Give an S3 user one more key, with the same rights", [required("user", "the user's name"), *KEY]),
    "s3_remove_key": ("Remove one key of an S3 user who has another", [required("access_key", "the access key id")]),
    "s3_get_keys": ("List the keys of all S3 users, without their secrets", []),
    "s3_add_grant": (
        "Let a user read or write another's bucket",
        [
            required("bucket", "the bucket"),
            required("user", "the user's name"),
            required("access", "write includes read", choices=["read", "write"]),
        ],
    ),
    "s3_remove_grant": ("Take a grant back", [required("bucket", "the bucket"), required("user", "the user's name")]),
    "s3_get_grants": ("List the grants", []),
    "s3_add_listener": (
        "Serve S3 on an address",
        [
            required("address", "IP:PORT; port 0 takes any that is free"),
            optional("tls_cert", "certificate chain in PEM form", type=path),
            optional("tls_key", "its private key in PEM form", type=path),
        ],
    ),
    "s3_remove_listener": ("Stop serving S3 on an address", [required("address", "IP:PORT")]),
    "s3_get_listeners": ("List the S3 listeners", []),
    "s3_reload_tls": ("Read the listeners' certificates and keys again", []),
    "s3_add_shm_listener": (
        "Let S3 clients on this machine hand over memory for their payloads",
        [
            required("socket", "path of the Unix socket", type=path),
            optional("socket_mode", "its permissions, in octal (default: as the umask has it)"),
            optional(
                "client_memory_mib",
                "how much of its clients' memory the target keeps mapped, and how much it allocates for clients "
                "that have not touched their pages (default: each a quarter of the usable memory)",
                type=int,
            ),
        ],
    ),
    "s3_remove_shm_listener": ("Stop taking shared memory on a socket", [required("socket", "its path", type=path)]),
    "s3_get_shm_listeners": ("List the shared-memory sockets", []),
    "s3_add_rdma_device": (
        "Move S3 payloads over an RDMA device",
        [
            required("device", "as ibv_devices names it"),
            optional("port", "the device's port (default: the first that is active)", type=int),
            optional("gid_index", "source GID (default: chosen for each peer)", type=int),
            optional("traffic_class", "DSCP times 4, on RoCE", type=int),
            optional("service_level", "0 to 15 on InfiniBand; 0 to 7, the priority, on RoCE", type=int),
            optional("pkey_index", "InfiniBand's partition, as its place in the port's table", type=number),
            optional("dc_key", "must equal rdma_dc_key of cuObject's clients", type=number),
            switch("allow_rc_shim", "serve elbencho's dialect, whose connect call is unsigned"),
            optional("allowed_subnets", "what tokens may name, beside the HTTP peer's address", nargs="+"),
        ],
    ),
    "s3_remove_rdma_device": ("Stop using an RDMA device", [required("device", "its name")]),
    "s3_get_rdma_devices": ("List the RDMA devices in use", []),
    "s3_get_stats": (
        "Count requests, bytes by transport, and RDMA failures and declines; show the RDMA devices' state",
        [],
    ),
    "bdev_object_create": (
        "Present the current version of an object as a read-only bdev",
        [
            required("name", "of the new bdev"),
            required("bucket", "the object's bucket"),
            required("key", "the object's key"),
            optional("etag", "fail unless the object has this ETag"),
            switch("verify", "check every read against the store's checksums, at the cost of a copy"),
        ],
    ),
    "bdev_object_delete": ("Remove an object's bdev", [required("name", "the bdev")]),
    "s3_set_options": (
        "Change options of the S3 gateway",
        [
            optional("domain", "host name under which buckets are virtual hosts"),
            optional("region", "the only region that requests may be signed for (default: any)"),
            optional("allow_sigv2", "true or false: serve requests that are signed with SigV2", type=json.loads),
            optional("etag", "how ETags of HTTP bodies are made", choices=["md5", "fast"]),
            optional("connection_memory_mib", "heap memory of all connections together", type=int),
            optional("idle_timeout_seconds", "how long a connection may make no progress", type=int),
            optional("upload_expiry_seconds", "how long an unused multipart upload is kept", type=int),
            optional("lifecycle_day_seconds", "how long a day is in the rules of buckets created later", type=int),
            optional("verify_rdma_reads", "true or false: check what is sent by RDMA", type=json.loads),
            optional("unmap_freed_space", "true or false: trim drives and shrink files", type=json.loads),
            optional("access_log", "file for a line on each request, opened anew; empty for none", type=optional_path),
        ],
    ),
    "s3_get_options": ("Show the options of the S3 gateway", []),
    "metrics_add_listener": ("Serve /metrics and /health", [required("address", "IP:PORT")]),
    "metrics_remove_listener": ("Stop serving metrics on an address", [required("address", "IP:PORT")]),
    "metrics_get_listeners": ("List the metrics listeners", []),
}


def call(method: str, parameters: list[Parameter], arguments: argparse.Namespace) -> None:
    """Calls a method with the parameters that the command line gives, and prints its result."""
    given = {}
    for parameter in parameters:
        value = getattr(arguments, parameter.destination)
        if value is not None:
            given[parameter.name] = value
    show(arguments.client.call(method, given))
    if method == "s3_add_grant":
        warn_of_missing_bucket(arguments.client, given["bucket"])


def warn_of_missing_bucket(client: Any, bucket: str) -> None:
    """s3_add_grant has no way to answer with a warning, so this looks for it in the store's."""
    # With no store open there is nothing to warn of. The type of that error differs between SPDK's versions.
    with contextlib.suppress(Exception):
        for warning in client.call("s3_get_store")["warnings"]:
            if f'grant on bucket "{bucket}"' in warning:
                print(f"warning: {warning}", file=sys.stderr)


def show(result: Any) -> None:
    # A method that has nothing to tell answers true.
    if result is not True:
        print(json.dumps(result, indent=2, ensure_ascii=False))


def shorten_connection_failures() -> None:
    """Makes a failure to connect one line. SPDK's rpc.py prints a traceback or several lines, by its version."""
    module: Any = sys.modules.get("spdk.rpc.client") or sys.modules.get("rpc.client")
    if module is None or "--server" in sys.argv:
        return
    connect = module.JSONRPCClient.__init__

    def connect_or_exit(client: Any, address: str, *arguments: Any, **options: Any) -> None:
        try:
            connect(client, address, *arguments, **options)
        except module.JSONRPCException as failure:
            cause = failure.__context__
            reason = cause.strerror if isinstance(cause, PermissionError) else "is one running?"
            sys.exit(f"rpc.py: no target answers on {address}: {reason}")

    module.JSONRPCClient.__init__ = connect_or_exit


def keep_flushes_on(subparsers: Any) -> None:
    """Keeps SPDK's rpc.py from sending enable_flush as false whenever any other NVMe option is set."""
    parser = subparsers.choices.get("bdev_nvme_set_options")
    if parser and parser.get_default("enable_flush") is False:
        parser.set_defaults(enable_flush=None)


def spdk_rpc_plugin_initialize(subparsers: Any) -> None:
    """What SPDK's rpc.py calls in a plugin, to let the plugin add its subcommands."""
    shorten_connection_failures()
    keep_flushes_on(subparsers)
    for method, (summary, parameters) in METHODS.items():
        parser = subparsers.add_parser(method, help=summary, description=summary)
        for parameter in parameters:
            parameter.add_to(parser)
        parser.set_defaults(func=partial(call, method, parameters))
