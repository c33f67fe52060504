"""`hicache bench`: each command takes its workload's options, and those of `_run`."""

import inspect
import json
import shlex
import signal
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from hicache.cli.options import AsJson, TraceFile, choices, progress_bar
from hicache.config import Config
from hicache.errors import ConfigError

if TYPE_CHECKING:
    from hicache.bench.session import Build

app = typer.Typer(help="Measure any OpenAI-compatible server, or compare tiers on a model.", no_args_is_help=True)

_DEFAULT_CLIENTS = 4

_load = partial(typer.Option, rich_help_panel="Load")
_server = partial(typer.Option, rich_help_panel="Server")
_own = partial(typer.Option, rich_help_panel="With --model alone")

Count = Annotated[int, typer.Option(min=1)]
OutputTokens = Annotated[int, typer.Option(min=1, help="In each reply.")]


def _run(
    name: str,
    build: "Build",
    workload: dict[str, Any],
    *,
    url: Annotated[str | None, _server(help="Such as http://127.0.0.1:8000.")] = None,
    model: Annotated[str | None, _server(help="With --url, the model to ask for. Alone, one to serve.")] = None,
    api_key: Annotated[str, _server(envvar="HICACHE_API_KEY", show_default=False)] = "none",
    max_model_len: Annotated[int | None, _server(min=1, help="Default: what the server says, or 8192.")] = None,
    concurrency: Annotated[int | None, _load(min=1, max=4096, help="Default: 4, or at a set pace 512.")] = None,
    rate: Annotated[float | None, _load(min=1e-3, help="Requests a second, arriving at random.")] = None,
    seed: Annotated[int, _load()] = 0,
    write_policy: Annotated[str, _own(help="With commas between.")] = "write_through,write_back",
    device_cache_size: Annotated[str | None, _own(help="Default: a fifth of the workload's KV.")] = None,
    host_cache_size: Annotated[str | None, _own(help="Default: half of the workload's KV.")] = None,
    storage_dir: Annotated[Path | None, _own(help="Each run uses a fresh folder within it.")] = None,
    serve_args: Annotated[str, _own(help="More flags for hicache serve, in quotes.", show_default=False)] = "",
    as_json: AsJson = False,
    out: Annotated[Path, typer.Option(help="A folder for report.json and report.html.")] = Path("hicache-report"),
) -> None:
    from hicache.bench import load, pages, report
    from hicache.bench.client import Client
    from hicache.bench.comparison import Comparison
    from hicache.bench.session import Session

    speed, policies = workload.get("speed"), choices(write_policy, "write_policy")
    if not (url or model):
        raise ConfigError("give --url to measure a running server, or --model to start some")
    if url and not url.startswith(("http://", "https://")):
        raise ConfigError("--url must start with http:// or https://")
    if url and (device_cache_size or host_cache_size or storage_dir or serve_args):
        raise ConfigError("a server at --url keeps its own settings; leave --url out to start servers with these")
    if rate and speed:
        raise ConfigError("give --rate or --speed, not both")
    Config.from_options(model="", device_cache_size=device_cache_size, host_cache_size=host_cache_size)
    pages.save(out, {})
    clients = concurrency or (load.MAX_CLIENTS if rate or speed else _DEFAULT_CLIENTS)
    with progress_bar() as progress:
        session = Session(build, seed, clients, rate, speed, max_model_len, progress)
        if url:
            runs = [session.measure("server", Client(url.rstrip("/").removesuffix("/v1"), model or "", api_key))]
        else:
            signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # so that its servers stop too
            flags, held = _words(serve_args), concurrency or _DEFAULT_CLIENTS
            own = Comparison(
                str(model), api_key, flags, policies, held, device_cache_size, host_cache_size, storage_dir
            )
            runs = own.run(session.measure)

    settings = workload | session.settings | {"concurrency": clients, "rate": rate, "seed": seed}
    page = report.page(f"hicache bench {name}", settings, runs)
    text = json.dumps({"workload": name, "settings": settings, "runs": runs}, indent=1, default=str)
    if as_json:
        typer.echo(text)
    else:
        page.print()
    pages.save(out, {"report.json": text + "\n", "report.html": page.html()})
    typer.echo(f"Wrote {out / 'report.json'} and {out / 'report.html'}", err=True)
    if any(run["failed_requests"] for run in runs):
        raise typer.Exit(1)


def _words(text: str) -> list[str]:
    try:
        return shlex.split(text)
    except ValueError as error:
        raise ConfigError(f"--serve-args: {error}") from None


def _command(workload: Callable[..., "Build"]) -> None:
    own = inspect.signature(workload).parameters
    shared = [one for one in inspect.signature(_run).parameters.values() if one.kind is one.KEYWORD_ONLY]

    def command(**options: Any) -> None:
        settings = {name: options.pop(name) for name in own}
        _run(workload.__name__, workload(**settings), settings, **options)

    vars(command)["__signature__"] = signature = inspect.Signature([*own.values(), *shared])
    command.__annotations__ = {name: parameter.annotation for name, parameter in signature.parameters.items()}
    app.command(workload.__name__, help=workload.__doc__)(command)


def _scenario(name: str, settings: dict[str, Any]) -> "Build":
    from hicache.bench import scenarios

    return partial(getattr(scenarios, name), **settings)


@_command
def rag(
    requests: Count = 64,
    documents: Count = 24,
    document_tokens: Annotated[int | None, typer.Option(min=1, help="Default: 1024, or what fits.")] = None,
    documents_per_request: Annotated[int, typer.Option(min=1, help="Their order varies.")] = 1,
    skew: Annotated[float, typer.Option(min=0, max=10, help="Zipf's exponent; 0 makes all equally popular.")] = 1.0,
    output_tokens: OutputTokens = 32,
) -> "Build":
    """Questions on documents, of which some are far more popular than others."""
    return _scenario("rag", locals())


@_command
def chat(
    chats: Count = 12,
    turns: Count = 4,
    context_tokens: Annotated[
        int | None, typer.Option(min=1, help="Before the first turn. Default: 1024, or what fits.")
    ] = None,
    output_tokens: OutputTokens = 32,
) -> "Build":
    """Conversations that take their turns in a random order."""
    return _scenario("chat", locals())


@_command
def long(
    documents: Count = 4,
    questions: Annotated[int, typer.Option(min=1, help="On each document.")] = 3,
    document_tokens: Annotated[int | None, typer.Option(min=1, help="Default: 16384, or what fits.")] = None,
    output_tokens: OutputTokens = 32,
) -> "Build":
    """A few questions on each of some long documents."""
    return _scenario("long", locals())


@_command
def trace(
    file: TraceFile,
    requests: Annotated[int | None, typer.Option(min=1, help="Send only the first so many.")] = None,
    speed: Annotated[float | None, typer.Option(min=1e-3, help="Keep the file's own times, this much faster.")] = None,
    block_tokens: Annotated[int | None, typer.Option(min=1, help="For each hash id. Default: what fits.")] = None,
    output_tokens: Annotated[int | None, typer.Option(min=1, help="Default: as in the file.")] = None,
) -> "Build":
    """Replay a trace, scaled to the model's context, or a file of real requests."""
    from hicache.bench import scenarios
    from hicache.bench.traces import TracedRequest, read_requests

    lines: list[Any] = read_requests(file)[:requests]
    if isinstance(lines[0], TracedRequest):
        return partial(scenarios.replay_trace, trace=lines, block_tokens=block_tokens, output_tokens=output_tokens)
    return lambda *_: scenarios.replay_log(lines, output_tokens)
