import socket
import subprocess
import sys

import pytest
from typer.testing import CliRunner

from hicache import server
from hicache.cli import app
from hicache.config import Config


def config_from(monkeypatch, arguments, env=None):
    seen = []
    monkeypatch.setattr(server, "run", lambda options: seen.append(Config.from_options(**options)))
    assert CliRunner().invoke(app, ["serve", *arguments.split()], env=env).exit_code == 0
    return seen[0]


def test_flags_answer_to_the_peers_names_and_to_variables(monkeypatch):
    arguments = "--model-path m --hicache-write-policy write_back --disable-radix-cache --hicache-size 2"
    config = config_from(monkeypatch, arguments, {"HICACHE_PORT": "9000"})
    assert (config.model.model, config.server.port) == ("m", 9000)
    assert (config.cache.write_policy, config.cache.no_prefix_cache) == ("write_back", True)
    assert config.cache.host_bytes(0) == 2 * 10**9


@pytest.mark.parametrize(("text", "size_bytes"), [("512MB", 512 * 10**6), ("4GiB", 4 << 30), ("1.5g", 15 * 10**8)])
def test_sizes_read_as_people_write_them(monkeypatch, text, size_bytes):
    assert config_from(monkeypatch, f"m --storage-size {text}").cache.storage_size == size_bytes


def test_a_kubernetes_service_variable_is_not_a_port(monkeypatch):
    assert config_from(monkeypatch, "m", {"HICACHE_PORT": "tcp://hicache:80"}).server.port == 8000


def test_a_busy_port_and_a_missing_model_each_give_one_line():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        busy = CliRunner().invoke(app, ["serve", "m", "--port", str(taken.getsockname()[1])])
    missing = CliRunner().invoke(app, ["serve", "/no/such/model", "--port", "0"])
    for result, cause in [(busy, "Address already in use"), (missing, "/no/such/model is not a folder")]:
        assert (result.exit_code, result.stderr.count("\n")) == (1, 1)
        assert cause in result.stderr


def test_help_does_not_import_torch():
    program = "import sys, hicache.cli; print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "False\n"
