"""A Ray cluster on this machine, whose nodes are as far apart as namespaces can make them."""

import os
import re
import socket
import subprocess
import sys
import threading
from contextlib import suppress
from pathlib import Path

import psutil

from tests.e2e.project import until

RAY = str(Path(sys.executable).with_name("ray"))
# Its own name and processes, and no sight of the projects. Killing `unshare` is a power cut.
APART = ["setpriv", "--pdeathsig=KILL", "unshare", "--uts", "--mount", "--pid", "--kill-child", "--mount-proc"]
BOOT = 'hostname "$1"; mount -t tmpfs none "$2"; shift 2; "$@" || echo "Ray has ended"; sleep infinity; exit'
AWAIT_NODES = """
import ray, sys, time
ray.init()
while sum(node["Alive"] for node in ray.nodes()) != int(sys.argv[1]):
    time.sleep(0.2)
"""
NO_FORK_HANDLERS = {"GRPC_ENABLE_FORK_SUPPORT": "0"}  # with them, Ray Client's server fails now and then


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


class Forward:
    """As `kubectl port-forward` is. Leaving it cuts every connection."""

    def __init__(self, client_address, port=0):
        host, target = client_address.removeprefix("ray://").split(":")
        self.target, self.sockets = (host, int(target)), [socket.create_server(("127.0.0.1", port))]
        self.port = self.sockets[0].getsockname()[1]
        self.address = f"ray://127.0.0.1:{self.port}"

    def __enter__(self):
        threading.Thread(target=self._accept, daemon=True).start()
        return self

    def _accept(self):
        with suppress(OSError):
            while True:
                pair = [self.sockets[0].accept()[0], socket.create_connection(self.target)]
                self.sockets += pair
                for ends in (pair, pair[::-1]):
                    threading.Thread(target=self._pump, args=ends, daemon=True).start()

    def _pump(self, source, target):
        with suppress(OSError):
            while data := source.recv(65536):
                target.sendall(data)

    def __exit__(self, *_):
        for each in self.sockets:
            with suppress(OSError), each:
                each.shutdown(socket.SHUT_RDWR)


class Node:
    def __init__(self, cluster, name, options, env):
        self.name, self.home = name, cluster.folder / name
        self.home.mkdir(exist_ok=True)
        env = {"PATH": str(cluster.tools), "HOME": str(self.home), "LANG": "C.UTF-8", "NODE": name, **env}
        env |= {"RAY_USAGE_STATS_ENABLED": "0", **cluster.settings}
        ports = 10100 + 500 * (cluster.started % 20)
        cluster.started += 1
        start = [RAY, "start", "--block", "--disable-usage-stats", "--object-store-memory=200000000", *options]
        start += [f"--min-worker-port={ports}", f"--max-worker-port={ports + 499}", "--dashboard-agent-listen-port=0"]
        start += [f"--node-ip-address=127.0.0.{cluster.started + 1}"]
        apart = [*APART, "sh", "-ec", BOOT, "boot", name, str(cluster.hidden)]
        self.log = self.home / "ray.log"
        with self.log.open("w") as log:
            self.process = subprocess.Popen(
                [*apart, *start], env=env, cwd=self.home, stdin=subprocess.DEVNULL, stdout=log, stderr=log
            )

    def await_start(self):
        until(lambda: re.search("Ray (runtime started|has ended)", self.log.read_text()), f"{self.name} to start")
        assert "Ray has ended" not in self.log.read_text(), self.log.read_text()
        return self

    def processes(self, *words):
        found = []
        for process in psutil.Process(self.process.pid).children(recursive=True):
            try:
                found += [process] if all(word in " ".join(process.cmdline()) for word in words) else []
            except psutil.Error:
                continue
        return found

    def kill(self):
        family = self.processes() if self.process.poll() is None else []
        self.process.kill()
        self.process.wait()
        psutil.wait_procs(family[1:], timeout=30)


class Cluster:
    settings = {  # noqa: RUF012
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": os.urandom(16).hex(),
        # By default Ray takes up to a minute to be sure that a node is dead.
        "RAY_health_check_initial_delay_ms": "0",
        "RAY_health_check_period_ms": "1000",
        "RAY_gcs_rpc_server_reconnect_timeout_s": "10",
    }

    def __init__(self, folder, tools, hidden):
        self.folder, self.tools, self.hidden, self.started, self.nodes = folder, tools, hidden, 0, {}
        self.address, self.client_address = f"127.0.0.2:{free_port()}", f"ray://127.0.0.2:{free_port()}"
        self.scratch = f"/tmp/loom-test-ray-{os.urandom(4).hex()}"  # the paths of sockets must be short

    def start_head(self):
        options = ["--head", "--num-cpus=0", "--include-dashboard=false", f"--temp-dir={self.scratch}"]
        ports = [
            f"--port={self.address.split(':')[1]}",
            f"--ray-client-server-port={self.client_address.split(':')[2]}",
        ]
        self.nodes["head"] = Node(self, "head", [*options, *ports], NO_FORK_HANDLERS).await_start()

    def add(self, name, cpus=2, env=None):
        """It has a resource of its own name."""
        options = [f"--address={self.address}", f"--num-cpus={cpus}", f'--resources={{"{name}": 100}}']
        self.nodes[name] = Node(self, name, options, env or {}).await_start()
        return self.nodes[name]

    def remove(self, names):
        """Until Ray has noticed, it would go on placing stages there."""
        for name in names:
            self.nodes.pop(name).kill()
        env = {"HOME": str(self.folder), "RAY_ADDRESS": self.address, "RAY_USAGE_STATS_ENABLED": "0", **self.settings}
        subprocess.run([sys.executable, "-c", AWAIT_NODES, str(len(self.nodes))], env=env, check=True, timeout=60)

    def stages_at_work(self):
        live = [node for node in self.nodes.values() if node.process.poll() is None]
        return [process for node in live for process in node.processes("ray::LoomStage")]

    def close(self):
        for node in reversed(self.nodes.values()):
            node.kill()
        subprocess.run(["rm", "-rf", self.scratch], check=True)
