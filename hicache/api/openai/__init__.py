"""OpenAI's routes."""

from starlette.routing import Route

from hicache.api.openai.chat import chat_completions
from hicache.api.openai.completions import completions
from hicache.api.openai.embeddings import embeddings
from hicache.api.openai.models import model, models
from hicache.api.openai.responses import responses

ROUTES = [
    Route("/v1/chat/completions", chat_completions, methods=["POST"]),
    Route("/v1/completions", completions, methods=["POST"]),
    Route("/v1/responses", responses, methods=["POST"]),
    Route("/v1/embeddings", embeddings, methods=["POST"]),
    Route("/v1/models", models),
    Route("/v1/models/{name:path}", model),
]
