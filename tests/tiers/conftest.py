import os
from contextlib import nullcontext

import pytest

from tests import services
from tests.engine.conftest import check  # noqa: F401


@pytest.fixture(scope="session")
def valkey_url(tmp_path_factory):
    [port] = services.free_ports(1)
    with services.valkey(tmp_path_factory.mktemp("valkey"), port):
        yield services.valkey_address(port)


@pytest.fixture(scope="session")
def valkey_cluster_url(tmp_path_factory):
    with services.valkey_cluster(tmp_path_factory.mktemp("cluster")) as url:
        yield url


@pytest.fixture(scope="session", autouse=True)
def starting_seaweedfs(tmp_path_factory):
    """It warms up while the tests of the local stores run."""
    with services.seaweedfs(tmp_path_factory.mktemp("seaweedfs")) if services.find("weed") else nullcontext() as server:
        yield server


@pytest.fixture(scope="session")
def seaweedfs(starting_seaweedfs):
    services.program("weed")
    services.wait_for_bucket(*starting_seaweedfs)
    return starting_seaweedfs


@pytest.fixture
def s3_url(seaweedfs):
    return seaweedfs[1]


@pytest.fixture(autouse=True)
def no_cloud(monkeypatch):
    """Whatever goes wrong, no test uses the developer's account or asks a cloud's metadata service."""
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    for name in ("AWS_METADATA_ENDPOINT", "AWS_ENDPOINT"):
        monkeypatch.setenv(name, f"http://127.0.0.1:{services.free_ports(1)[0]}")
