"""Sends a server requests of many shapes, so that it compiles the kernels for all of them.

Every prompt is a list of made-up token ids. Triton compiles a kernel anew for a size that is 1 or
a multiple of 16, and engines choose tile sizes by the number of tokens, so the sizes cover those.
"""

import random
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

from enginekiln.serving.launch import RefusedRequestError, RunningServer

_LENGTHS = sorted({size for n in range(15) for size in (2**n, 2**n + 1, 3 * 2**n // 2)})
_BATCH_SIZES = (2, 3, 5, 8, 16, 17, 33, 64)
_NEW_TOKENS = 8
_TOKEN_IDS = range(10, 250)  # Every vocabulary has these.
_SAMPLING: list[dict[str, object]] = [
    {"temperature": 0},
    {"temperature": 1},
    {"temperature": 0.7, "top_p": 0.9},
    {"temperature": 0.7, "top_k": 20},
    {"temperature": 0.7, "top_p": 0.9, "top_k": 20, "seed": 1},
    {"temperature": 0.7, "presence_penalty": 0.5, "repetition_penalty": 1.1},
    {"temperature": 0, "logprobs": 1},
    {"temperature": 0, "logprobs": 5},
]


def send(server: RunningServer) -> None:
    """Send single prompts of each length, and then batches of mixed lengths and settings."""
    chosen = random.Random(0)
    model = server.post("/v1/models")["data"][0]
    limit = (model.get("max_model_len") or _LENGTHS[-1]) - 2 * _NEW_TOKENS
    lengths = [length for length in _LENGTHS if length <= limit]
    generates = "/v1/completions" in server.post("/openapi.json")["paths"]

    def request(length: int, sampling: dict[str, object]) -> dict[str, Any]:
        tokens = chosen.choices(_TOKEN_IDS, k=length)
        if not generates:
            return {"input": tokens}
        return {"prompt": tokens, "max_tokens": _NEW_TOKENS, "ignore_eos": True, **sampling}

    def post(fields: dict[str, Any]) -> None:
        route = "/v1/completions" if generates else "/v1/embeddings"
        server.post(route, model=model["id"], **fields)

    for length in lengths:
        post(request(length, _SAMPLING[0]))
    accepted = []
    for sampling in _SAMPLING:
        with suppress(RefusedRequestError):  # As some are with speculative decoding.
            post(request(lengths[len(lengths) // 3], sampling))
            accepted.append(sampling)
    short = lengths[: 2 * len(lengths) // 3 + 1]
    with ThreadPoolExecutor(max(_BATCH_SIZES)) as pool:
        for size in _BATCH_SIZES:
            for settings in (accepted[:1], accepted[:4], accepted):
                sizes = chosen.choices(short, k=size)
                list(pool.map(post, [request(each, chosen.choice(settings)) for each in sizes]))
