"""A real etcd in a folder of its own."""

import contextlib
import os
import re
import signal
import subprocess
import urllib.request

from .examples import free_port
from .target import CACHE, wait_until

# scripts/lib/etcd.sh puts the programs there, unless the system has them.
ENVIRONMENT = {"PATH": f"{CACHE / 'etcd'}:{os.environ['PATH']}"}


class Etcd:
    """`tls` has the files of a certificate that is its own authority. Clients must then present it too."""

    def __init__(self, folder, members=1, host="127.0.0.1", tls=None):
        self.folder = folder
        self.tls = tls
        self.ports = [free_port() for _ in range(members)]
        self.urls = [f"{'https' if tls else 'http'}://{host}:{port}" for port in self.ports]
        self.peer_urls = [f"http://127.0.0.1:{free_port()}" for _ in range(members)]
        self.processes = []
        self.start()

    def start(self):
        everyone = ",".join(f"etcd{number}={url}" for number, url in enumerate(self.peer_urls))
        for number, (url, peer_url) in enumerate(zip(self.urls, self.peer_urls, strict=True)):
            name = f"etcd{number}"
            flags = {
                "name": name,
                "data-dir": name,
                "listen-client-urls": url,
                "advertise-client-urls": url,
                "listen-peer-urls": peer_url,
                "initial-advertise-peer-urls": peer_url,
                "initial-cluster": everyone,
            }
            if self.tls:
                certificate = self.tls["tls_cert"]
                flags |= {"cert-file": certificate, "key-file": self.tls["tls_key"], "trusted-ca-file": certificate}
            command = ["etcd", *(f"--{flag}={value}" for flag, value in flags.items())]
            with (self.folder / f"{name}.log").open("a") as log:
                self.processes.append(subprocess.Popen(command, cwd=self.folder, env=ENVIRONMENT, stderr=log))
        try:
            wait_until(lambda: self.etcdctl("--dial-timeout=300ms", "get", "any", check=False).returncode == 0, "etcd")
        except AssertionError:
            self.close()
            print(*(log.read_text()[-2000:] for log in self.folder.glob("etcd*.log")))
            raise

    def etcdctl(self, *arguments, check=True):
        flags = [f"--endpoints={','.join(self.urls)}"]
        if self.tls:
            flags += [f"--{flag}={self.tls['tls_cert']}" for flag in ("cacert", "cert")]
            flags.append(f"--key={self.tls['tls_key']}")
        return subprocess.run(["etcdctl", *flags, *arguments], env=ENVIRONMENT, capture_output=True, check=check)

    def close(self):
        for process in self.processes:
            process.kill()
            process.wait()
        self.processes = []

    @contextlib.contextmanager
    def frozen(self, *members):
        for member in members:
            self.processes[member].send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            for member in members:
                self.processes[member].send_signal(signal.SIGCONT)

    def calls(self):
        """How many calls the members have begun, by their own count, but for renewals of leases."""
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        text = "".join(opener.open(f"{url}/metrics").read().decode() for url in self.urls)
        counts = re.findall(r'^grpc_server_started_total{grpc_method="(\w+)".*} (\S+)$', text, re.MULTILINE)
        assert counts
        return int(sum(float(count) for method, count in counts if method != "LeaseKeepAlive"))
