import httpx
import openai
import pytest

from hicache.bench.servers import HICACHE_SERVE, running
from tests.checkpoints import SMOLLM


@pytest.fixture(scope="session")
def url(tmp_path_factory):
    flags = ["--device", "cpu", "--device-cache-size", "256MB", "--storage-dir", str(tmp_path_factory.mktemp("store"))]
    with running([*HICACHE_SERVE, SMOLLM, *flags]) as server:
        yield server.url


@pytest.fixture
def client(url):
    with openai.OpenAI(base_url=f"{url}/v1", api_key="unused", max_retries=0) as client:
        yield client


@pytest.fixture
def http(url):
    with httpx.Client(base_url=url, timeout=120) as http:
        yield http
