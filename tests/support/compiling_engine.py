"""The `vllm.cli` of a toy release whose server fills the real engine's caches, and lists misses."""

import http.server
import json
import os
import sys
from pathlib import Path


def cached(variable, name, text, usual=""):
    """Compile a file, unless the cache has it. Give what the cache then holds."""
    path = Path(os.environ.get(variable) or os.path.expanduser(usual), name)
    if not path.exists():
        print("compiled", name.partition("/")[0], flush=True)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    return path


def engines(name, text):
    return cached("VLLM_CACHE_ROOT", name, text, "~/.cache/vllm").read_text()


def start():
    from vllm import engine

    if "--crash" in sys.argv:
        raise RuntimeError("the model does not fit")
    if "--plugin" in sys.argv:
        import my_plugin  # noqa: F401
    cubin = cached("TRITON_CACHE_DIR", "triton/kernel.cubin", "code")
    group = cached("TRITON_CACHE_DIR", "triton/__grp__kernel.json", json.dumps(str(cubin)))
    assert json.loads(group.read_text()) == str(cubin)
    cached("DG_JIT_CACHE_DIR", "deep_gemm/kernel.cubin", os.environ.get("LEAK", ""))
    engines("flashinfer_autotune_cache/tuned.json", "{}")
    engines("assets/picture", "A download.")
    # As with a compiler pass, nothing in the file's name tells the patches apart.
    key = "".join(os.environ.get(name, "") for name in ("CUDA_HOME", "CXX"))  # As vLLM's has.
    print("answer", engines(f"torch_compile_cache/{key}/model", str(engine.step_5())))
    print("plan", os.environ.get("VLLM_ENABLE_STARTUP_PLAN"), flush=True)


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        models = [{"id": "model", "max_model_len": 40}]
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps({"data": models, "paths": ["/v1/completions"]}).encode())

    def do_POST(self):
        prompt = json.loads(self.rfile.read(int(self.headers["Content-Length"])))["prompt"]
        if len(prompt) == 17:
            cached("TRITON_CACHE_DIR", "odd_size/kernel.cubin", "code")
        self.do_GET()

    def log_message(self, *_):
        pass


def main():
    start()
    if "--port" in sys.argv:
        http.server.ThreadingHTTPServer.request_queue_size = 128
        address = ("127.0.0.1", int(sys.argv[sys.argv.index("--port") + 1]))
        http.server.ThreadingHTTPServer(address, Handler).serve_forever()
    cached("TRITON_CACHE_DIR", "odd_size/kernel.cubin", "code")
