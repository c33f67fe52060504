import functools

import httpx
import openai
import pytest
from starlette.testclient import TestClient

from hicache import AsyncEngine
from hicache.bench.servers import HICACHE_SERVE, running
from hicache.engine.tokenizer import Tokenizer
from hicache.server import create_app
from tests import scripted
from tests.checkpoints import SMOLLM
from tests.live import live_server


@pytest.fixture(scope="session")
def url(tmp_path_factory):
    flags = [
        "--device",
        "cpu",
        "--device-cache-size",
        "256MB",
        "--api-key",
        "secret",
        "--admin-key",
        "secret",
        "--storage-dir",
        str(tmp_path_factory.mktemp("store")),
    ]
    with running([*HICACHE_SERVE, SMOLLM, *flags]) as server:
        yield server.url


@pytest.fixture
def client(url):
    with openai.OpenAI(base_url=f"{url}/v1", api_key="secret", max_retries=0) as client:
        yield client


@pytest.fixture
def http(url):
    with httpx.Client(base_url=url, headers={"x-api-key": "secret"}, timeout=120) as http:
        yield http


@pytest.fixture
def serve(tiny_model, tmp_path):
    """An app in this process, on the tiny model."""

    def serve(**options):
        engine = AsyncEngine(tiny_model, device="cpu", storage_dir=tmp_path, prefetch_policy="wait_complete", **options)
        return TestClient(create_app(engine), "http://localhost")

    return serve


@pytest.fixture(scope="session")
def thinker_url(tiny_model):
    """A live server on the tiny model, with a template that has tools and reasoning."""
    with live_server(tiny_model, served_model_name="tiny", chat_template=scripted.THINKING_TEMPLATE) as url:
        yield url


@pytest.fixture
def say(monkeypatch, tiny_model):
    """Gives the text that the tiny model will try to reply with."""
    return functools.partial(scripted.script, monkeypatch, Tokenizer.load(tiny_model))
