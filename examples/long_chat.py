"""A chat in the terminal that goes on where it stopped. After a restart its history is read from disk, not computed.

python examples/long_chat.py chat.json
"""

import json
import sys
from pathlib import Path

import typer

from hicache import Engine, Result, SamplingParams


def main(history: Path, model: str = "HuggingFaceTB/SmolLM2-135M-Instruct", storage_dir: Path | None = None) -> None:
    messages = json.loads(history.read_bytes()) if history.exists() else []
    with Engine(model, storage_dir=storage_dir) as engine:
        print("Type a message, or Ctrl-D to stop.", file=sys.stderr)
        for line in sys.stdin:
            messages.append({"role": "user", "content": line.strip()})
            pieces = []
            for piece in engine.stream(messages, SamplingParams(max_tokens=128, temperature=0)):
                print(piece.text, end="", flush=True)
                pieces.append(piece)
            reply = Result.join(pieces)
            print(f"\n[{reply.cached_tokens} of {reply.prompt_tokens} tokens were cached]")
            messages.append({"role": "assistant", "content": reply.text})
            draft = history.with_name(f"{history.name}.new")  # so that a crash never leaves half a file
            draft.write_text(json.dumps(messages))
            draft.replace(history)


if __name__ == "__main__":
    typer.run(main)
