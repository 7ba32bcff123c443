"""The server of a toy engine, which answers as both vLLM and SGLang do. A token is a character."""

import argparse
import json
import math
import os
import signal
import subprocess
import sys
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from . import kernel

LETTERS = range(ord("a"), ord("z") + 1)


def logprobs(text):
    logits = {token: kernel.logit(text[-2:], token) for token in LETTERS}
    total = math.log(sum(map(math.exp, logits.values())))
    return {t: logit - total for t, logit in sorted(logits.items(), key=lambda item: -item[1])}


def generate(prompt, length):
    text, steps = prompt, []
    for _ in range(length):
        steps.append(list(logprobs(text).items())[:5])
        text += chr(steps[-1][0][0])
    return kernel.shown(text[len(prompt) :]), steps


def scores(text):
    return [(ord(c), logprobs(text[:n]).get(ord(c), -20)) for n, c in enumerate(text) if n]


def as_vllm(request):
    text, steps = generate(request["prompt"], request["max_tokens"])
    choice = {"text": text, "logprobs": None, "prompt_logprobs": None}
    if "logprobs" in request:
        choice["logprobs"] = {
            "tokens": [f"token_id:{step[0][0]}" for step in steps],
            "token_logprobs": [step[0][1] for step in steps],
            "top_logprobs": [{f"token_id:{t}": value for t, value in step} for step in steps],
        }
    if "prompt_logprobs" in request:
        listed = [{token: {"logprob": value}} for token, value in scores(request["prompt"])]
        choice["prompt_logprobs"] = [None, *listed]
    return {"choices": [choice]}


def as_sglang(request):
    text, steps = generate(request["text"], request["sampling_params"]["max_new_tokens"])
    scored = scores(request["text"]) if request.get("logprob_start_len") == 0 else []
    about = {
        "output_token_logprobs": [[step[0][1], step[0][0], None] for step in steps],
        "output_top_logprobs": [[[value, t, None] for t, value in step] for step in steps],
        "input_token_logprobs": [[None, 0, None], *([value, t, None] for t, value in scored)],
    }
    return {"text": text, "meta_info": about}


class Handler(BaseHTTPRequestHandler):
    def _send(self, reply):
        key = self.server.arguments.api_key
        is_allowed = self.path == "/health" or self.headers["Authorization"] == f"Bearer {key}"
        self.send_response(200 if is_allowed or not key else 401)
        self.end_headers()
        self.wfile.write(json.dumps(reply).encode())

    def do_GET(self):
        about = {"arguments": sys.argv[1:], "variables": dict(os.environ), "ms": kernel.TOKEN_MS}
        self._send(about | {"python": sys.executable, "pids": [os.getpid(), self.server.worker]})

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self._send(as_sglang(request) if self.path == "/generate" else as_vllm(request))

    def log_message(self, *_):
        pass


def main(words):
    parser = argparse.ArgumentParser()
    for flag in ("--host", "--model-path", "--api-key"):
        parser.add_argument(flag)
    parser.add_argument("--port", type=int, default=8000)
    parser.add_argument("--gpu-memory-utilization", "--mem-fraction-static", type=float, default=1)
    parser.add_argument("--weights", type=float, default=0, help="their share of the GPU's memory")
    arguments, _ = parser.parse_known_args(words)
    if arguments.weights > arguments.gpu_memory_utilization:
        sys.exit("no memory is left for the KV cache")
    kernel.load()
    ThreadingHTTPServer.request_queue_size = 64
    server = ThreadingHTTPServer((arguments.host, arguments.port), Handler)
    # A worker that the server forgets, in a session of its own.
    server.worker = subprocess.Popen(["sleep", "600"], start_new_session=True).pid
    server.arguments = arguments
    with open(os.path.expanduser("~/launches"), "a") as launches:
        print(os.getpid(), server.worker, file=launches)
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda received, _: sys.exit(40 + received))
    server.serve_forever()
