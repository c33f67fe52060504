import io
import re

from starlette.testclient import TestClient

from examples import long_chat, rag_service
from hicache import AsyncEngine
from tests.checkpoints import SMOLLM


def test_the_rag_service_answers_from_a_pinned_document_and_forgets_it(tmp_path):
    (tmp_path / "manual.txt").write_text("The door is opened by the red lever. " + "Keep the hinges oiled. " * 20)
    (tmp_path / "menu.txt").write_text("On Fridays the canteen serves pea soup.")
    engine = AsyncEngine(SMOLLM, device="cpu", device_cache_size="64MB", storage_dir=tmp_path / "store")
    with TestClient(rag_service.create_app(engine, tmp_path)) as http:
        reply = http.post("/ask", content="Which lever opens the door?").json()
        assert reply["document"] == "manual.txt" and "red" in reply["answer"] and reply["cached_tokens"] > 120
        assert http.delete("/documents/manual.txt").json()["storage"] > 120
        assert http.post("/ask", content="Which lever opens the door?").json()["document"] == "menu.txt"


def test_the_long_chat_resumes_after_a_restart(tmp_path, monkeypatch, capsys):
    for line in ("What is the capital of France?\n", "And of Italy?\n"):
        monkeypatch.setattr("sys.stdin", io.StringIO(line))
        long_chat.main(tmp_path / "chat.json", SMOLLM, tmp_path / "store")
    output = capsys.readouterr().out
    assert "Paris" in output and "Rome" in output and re.findall(r"\[(\d+) of", output) == ["0", "32"]
