"""`kantele rpc`: Kantele's methods as rpc.py has them, and any of SPDK's by JSON, with no need for SPDK's own tool."""

import argparse
import json
import socket
import sys
from typing import Any

import kantele_rpc

PROGRAM = "kantele rpc"


class CallError(Exception):
    pass


class Client:
    """Calls the JSON-RPC server on a Unix socket."""

    def __init__(self, path: str) -> None:
        self.path = path

    def call(self, method: str, parameters: Any = None) -> Any:
        request = {"jsonrpc": "2.0", "id": 1, "method": method}
        # SPDK's methods that take no parameters refuse even an empty set.
        if parameters:
            request["params"] = parameters
        try:
            response = self.exchange(request)
        except (FileNotFoundError, ConnectionRefusedError) as failure:
            raise CallError(f"no target answers on {self.path}: is one running?") from failure
        except OSError as failure:
            raise CallError(f"no answer from {self.path}: {failure}") from failure
        if "error" in response:
            raise CallError(f"{method}: {response['error']['message']}")
        return response["result"]

    def exchange(self, request: dict[str, Any]) -> Any:
        with socket.socket(socket.AF_UNIX) as connection:
            connection.connect(self.path)
            connection.sendall(json.dumps(request).encode())
            # SPDK writes each answer as one line.
            line = connection.makefile("rb").readline()
        if not line.endswith(b"\n"):
            raise OSError("the target has closed the connection")
        return json.loads(line)


def save_config(arguments: argparse.Namespace) -> None:
    """SPDK lists its subsystems in the order in which they start, which is the order of a config."""
    client = arguments.client
    names = [entry["subsystem"] for entry in client.call("framework_get_subsystems")]
    sections = [{"subsystem": name, "config": client.call("framework_get_config", {"name": name})} for name in names]
    print(json.dumps({"subsystems": sections}, indent=2))


def call_any(arguments: argparse.Namespace) -> None:
    kantele_rpc.show(arguments.client.call(arguments.method, arguments.parameters))


def json_object(text: str) -> dict[str, Any]:
    """argparse shows this function's name when it refuses a value."""
    return dict(json.loads(text))


def parse_arguments() -> argparse.Namespace:
    common = argparse.ArgumentParser(PROGRAM, add_help=False)
    common.add_argument(
        "-s", dest="client", metavar="SOCKET", type=Client, default="/var/tmp/spdk.sock", help="default: %(default)s"
    )
    description = (
        "Manage a running target. Any other method, such as SPDK's own, takes its parameters as one JSON object."
    )
    parser = argparse.ArgumentParser(PROGRAM, description=description, parents=[common])
    subparsers = parser.add_subparsers(metavar="METHOD", required=True)
    kantele_rpc.spdk_rpc_plugin_initialize(subparsers)
    saver = subparsers.add_parser("save_config", help="Print a config that recreates the running target")
    saver.set_defaults(func=save_config)

    _, rest = common.parse_known_args()
    if rest and not rest[0].startswith("-") and rest[0] not in subparsers.choices:
        other = subparsers.add_parser(rest[0])
        other.add_argument("parameters", type=json_object, nargs="?", help="one JSON object, as in the config")
        other.set_defaults(func=call_any, method=rest[0])
    return parser.parse_args()


if __name__ == "__main__":
    command = parse_arguments()
    try:
        command.func(command)
    except CallError as error:
        sys.exit(f"{PROGRAM}: {error}")
