"""Two replicas and one Valkey behind vllm-router."""

import signal
import sys
from concurrent.futures import ThreadPoolExecutor

import httpx
import openai

from hicache.bench.servers import running
from tests import services
from tests.api.test_life_cycle import SLOW_SERVER
from tests.checkpoints import OTHERS, PROMPT
from tests.live import live_server


def test_replicas_share_prefixes_and_lose_no_request_with_the_store_or_each_other(tiny_model, tmp_path, eventually):
    def complete(prompt, tokens=4):
        reply = client.completions.create(
            model="m", prompt=prompt, max_tokens=tokens, temperature=0, logprobs=2, extra_body={"ignore_eos": True}
        )
        assert reply.usage.completion_tokens == tokens
        return reply.choices[0].logprobs, reply.usage.prompt_tokens_details.cached_tokens_by_tier["storage"]

    def stats(url):
        return httpx.get(f"{url}/v1/cache/stats").json()

    [port] = services.free_ports(1)
    options = {"storage": services.valkey_address(port), "served_model_name": "m"}
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    flags += ["--device=cpu", "--threads=1", "--prefetch-policy=wait_complete", "--speculation=off"]
    with (
        services.valkey(tmp_path, port) as valkey,
        running([sys.executable, "-c", SLOW_SERVER, "serve", tiny_model, *flags]) as slow,
        live_server(tiny_model, **options) as quick,
        services.router(tmp_path, [slow.url, quick], "round_robin") as url,
        openai.OpenAI(base_url=f"{url}/v1", api_key="unused", max_retries=0) as client,
        ThreadPoolExecutor(4) as clients,
    ):
        cold, _ = complete(PROMPT)
        eventually(lambda: services.valkey_client(port).dbsize() >= 18)
        assert complete(PROMPT) == (cold, 288)
        chunks = client.chat.completions.create(
            model="m", messages=[{"role": "user", "content": "Hello"}], max_tokens=2, stream=True
        )
        assert list(chunks)[-1].choices[0].finish_reason

        load = [clients.submit(complete, prompt) for prompt in OTHERS * 2]
        eventually(lambda: services.valkey_client(port).dbsize() > 30)
        valkey.kill()
        answers = [request.result()[0] for request in load]
        assert answers[:6] == answers[6:] and stats(slow.url)["tiers"]["storage"]["faults"]

        load = [clients.submit(complete, prompt, tokens=20) for prompt in OTHERS * 2]
        eventually(lambda: stats(slow.url)["running_requests"])
        slow.process.send_signal(signal.SIGTERM)
        answers = [request.result()[0] for request in load]
        assert answers[:6] == answers[6:]
        slow.process.wait()
        assert [complete(PROMPT)[0] for _ in range(2)] == [cold] * 2
