"""Other people's programs, which tests drive on loopback."""

import json
import os
import shutil
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial
from pathlib import Path

import httpx
import pytest
import redis
from obstore.exceptions import BaseError

from hicache.tiers.stores.s3 import S3Blobs

PASSWORD = "open/sesame"
IN_URL = "open%2Fsesame"

_START_TIMEOUT_S = 60
_PATH = os.pathsep.join([os.environ["PATH"], f"{sys.prefix}/bin", f"{sys.prefix}/services/bin"])


def find(*names):
    """The first of them that is on PATH or in the venv."""
    return next(filter(None, (shutil.which(name, path=_PATH) for name in names)), None)


def program(*names):
    """Without any of them the test is skipped, or in CI fails."""
    give_up = pytest.fail if os.environ.get("CI") else pytest.skip
    return find(*names) or give_up(f"{names[0]} is not installed; see .ci/run")


def free_ports(count):
    with ExitStack() as sockets:
        return [sockets.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


def wait_until(is_ready, *processes):
    deadline_s = time.monotonic() + _START_TIMEOUT_S
    while time.monotonic() < deadline_s and all(process.poll() is None for process in processes):
        with suppress(OSError, httpx.HTTPError, redis.RedisError, BaseError):
            if is_ready():
                return
        time.sleep(0.02)
    pytest.fail(f"not ready: {[process.args for process in processes]}; the log is in its working folder")


@contextmanager
def started(command, folder):
    with (
        Path(folder, "log").open("ab") as log,
        subprocess.Popen(list(map(str, command)), cwd=folder, stdout=log, stderr=log) as process,
    ):
        try:
            yield process
        finally:
            process.kill()


@contextmanager
def valkey(folder, port, *flags):
    command = [program("valkey-server", "redis-server"), "--bind", "127.0.0.1", "--port", port, "--save", ""]
    command += ["--requirepass", PASSWORD, "--maxmemory", "1gb", "--maxmemory-policy", "allkeys-lru", *flags]
    with started(command, folder) as process:
        wait_until(lambda: socket.create_connection(("127.0.0.1", port)).close() is None, process)
        yield process


def valkey_client(port):
    return redis.Redis("127.0.0.1", port, password=PASSWORD)


def valkey_address(port):
    return f"valkey://:{IN_URL}@127.0.0.1:{port}"


@contextmanager
def valkey_cluster(folder):
    """Two nodes, with half of the slots each."""
    ports = free_ports(4)
    with ExitStack() as nodes:
        for port, bus, first_slot in [(*ports[:2], 0), (*ports[2:], 8192)]:
            flags = ["--cluster-enabled", "yes", "--cluster-port", bus, "--cluster-config-file", f"{port}.conf"]
            nodes.enter_context(valkey(folder, port, *flags, "--cluster-announce-ip", "127.0.0.1"))
            valkey_client(port).execute_command("CLUSTER", "ADDSLOTSRANGE", first_slot, first_slot + 8191)
        valkey_client(ports[0]).execute_command("CLUSTER", "MEET", "127.0.0.1", *ports[2:])
        wait_until(lambda: all(valkey_client(port).cluster("info")["cluster_state"] == "ok" for port in ports[::2]))
        yield valkey_address(ports[0])


@contextmanager
def seaweedfs(folder):
    """Yields its process and the URL of a bucket, which takes writes some 15 s later: see `wait_for_bucket`."""
    servers = ("master", "volume", "filer", "s3")
    ports = dict(zip([f"{name}.port{kind}" for name in servers for kind in ("", ".grpc")], free_ports(8), strict=True))
    keys = {"accessKey": "tester", "secretKey": PASSWORD}
    identity = {"name": "tester", "credentials": [keys], "actions": ["Admin"]}
    Path(folder, "s3.json").write_text(json.dumps({"identities": [identity]}))
    command = [program("weed"), "server", "-dir=.", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.telemetry=false"]
    command += ["-master.peers=none", "-master.volumeSizeLimitMB=1024", "-volume.max=24", "-volume.minFreeSpace=0"]
    command += [
        "-s3",
        "-s3.config=s3.json",
        "-s3.port.iceberg=0",
        "-filer.localSocket=f.sock",
        "-s3.localSocket=s.sock",
    ]
    filer, endpoint = (f"http://127.0.0.1:{ports[f'{name}.port']}" for name in ("filer", "s3"))
    command += [f"-{name}={port}" for name, port in ports.items()]
    with started(command, folder) as process:
        wait_until(lambda: httpx.post(f"{filer}/buckets/pages/").is_success, process)
        yield process, f"s3://tester:{IN_URL}@pages/kv?endpoint={endpoint}"
    for name in servers:
        Path(f"/tmp/seaweedfs-{name}-grpc-{ports[f'{name}.port.grpc']}.sock").unlink(missing_ok=True)


def wait_for_bucket(process, url):
    with closing(S3Blobs(url, None)) as bucket:
        for name in ("first", "second"):  # the first gets through while the master is still warming up
            wait_until(partial(lambda name: bucket.put([name], [bytes(1 << 16)]) is None, name), process)


@contextmanager
def router(folder, replicas, policy):
    """Yields its URL."""
    port, metrics_port = free_ports(2)
    command = [program("vllm-router"), "--worker-urls", *replicas, "--policy", policy]
    command += [
        "--host=127.0.0.1",
        f"--port={port}",
        "--prometheus-host=127.0.0.1",
        f"--prometheus-port={metrics_port}",
    ]
    with started(command, folder) as process:
        wait_until(lambda: httpx.get(f"http://127.0.0.1:{port}/health").is_success, process)
        yield f"http://127.0.0.1:{port}"
