"""The admin routes for adapters and weights."""

import socket
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.shared_memory import SharedMemory

import pytest
import safetensors.torch

from hicache.loader.updates import UpdateGroup
from tests.checkpoints import save_adapter

NORM = "model.norm.weight"


@pytest.fixture
def http(serve):
    with serve() as http:
        yield http


def answer(http, **fields):
    body = {"prompt": "Hello", "max_tokens": 3, "temperature": 0, "logprobs": 0, **fields}
    return http.post("/v1/completions", json=body).json()["choices"][0]["logprobs"]


def test_an_adapter_is_a_model_while_it_is_loaded(http, tiny_model, tmp_path_factory):
    save_adapter(tiny_model, folder := tmp_path_factory.mktemp("adapter"))
    assert http.post("/v1/load_lora_adapter", json={"lora_name": "a/b", "lora_path": str(folder)}).json()["success"]
    assert [card["id"] for card in http.get("/v1/models").json()["data"]] == [str(tiny_model), "a/b"]
    assert http.get("/v1/models/a/b").json()["parent"] == str(tiny_model) and answer(http, model="a/b") != answer(http)
    assert [http.post("/unload_lora_adapter", json={"lora_name": "a/b"}).status_code for _ in range(2)] == [200, 404]
    assert http.post("/v1/completions", json={"prompt": "a", "model": "a/b"}).status_code == 404
    assert http.post("/load_lora_adapter", json={"lora_name": "c", "lora_path": str(tiny_model)}).status_code == 400


def test_each_way_of_updating_gives_the_same_weights(http, tiny_model):
    changed = {NORM: -safetensors.torch.load_file(tiny_model / "model.safetensors")[NORM]}
    data, original, seen = safetensors.torch.save(changed), answer(http), []

    def note_and_change_back(response):
        seen.append((response.json()["weight_version"], answer(http)))
        assert http.post("/update_weights_from_disk", json={"model_path": str(tiny_model)}).status_code == 200
        assert seen[-1][1] != answer(http) == original

    note_and_change_back(http.post("/update_weights_from_tensor", content=data))
    segment = SharedMemory(create=True, size=len(data))
    segment.buf[:] = data
    note_and_change_back(http.post("/update_weights_from_ipc", json={"shared_memory": segment.name}))
    segment.close()
    segment.unlink()
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    with ThreadPoolExecutor() as trainer:
        joining = trainer.submit(UpdateGroup, "127.0.0.1", port, 0, 2)
        address = {"master_address": "127.0.0.1", "master_port": port, "rank_offset": 1, "world_size": 2}
        assert http.post("/init_weights_update_group", json=address | {"backend": "gloo"}).status_code == 200
        trainer.submit(joining.result().send, changed)
        body = {"names": [NORM], "dtypes": ["bfloat16"], "shapes": [[96]]}
        note_and_change_back(http.post("/update_weights_from_distributed", json=body))
    assert [http.post("/destroy_weights_update_group", json={}).status_code for _ in range(2)] == [200, 400]
    assert seen == [seen[0]] * 3
    assert http.post("/update_weights_from_tensor", content=b"\x80\x04pickle").status_code == 400
