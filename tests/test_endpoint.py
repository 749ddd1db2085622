"""`eval --endpoint`, against a small server of the tests' own and against real engines."""

import json
import os
import re
import shutil
import socket
import subprocess
import threading
import time
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, HTTPServer
from types import SimpleNamespace

import httpx
import pytest
from support import checkpoint_of, ramp, stock
from test_chat import templated

import longctx

KEY = "not-a-real-key"


@pytest.fixture
def server(tokenizer, monkeypatch):
    """It answers with the first long number in what it keeps of a prompt."""
    monkeypatch.setenv("LONGCTX_API_KEY", KEY)
    state = SimpleNamespace(keeps=10**6, wraps=0, status=200, paths=[], keys=set())

    class Handler(BaseHTTPRequestHandler):
        def reply(self, body):
            state.paths.append(self.path)
            state.keys.add(self.headers["Authorization"])
            self.send_response(state.status)
            self.end_headers()
            self.wfile.write(json.dumps(body if state.status == 200 else {"error": f"bad key {KEY}"}).encode())

        def do_GET(self):
            self.reply({"data": [{"id": "/no/such/model"}]})

        def do_POST(self):
            ids = tokenizer.encode(json.loads(self.rfile.read(int(self.headers["Content-Length"])))["prompt"])
            text = " " + "".join(re.findall(r"\d{4,}", tokenizer.decode(ids[-state.keeps :]))[:1])
            read = min(len(ids), state.keeps)
            usage = {"usage": {"prompt_tokens": read + state.wraps}, "prompt_eval_count": read}
            self.reply({"choices": [{"text": text}], "response": text} | usage)

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as running:
        threading.Thread(target=running.serve_forever, args=[0.01], daemon=True).start()
        state.url = f"http://127.0.0.1:{running.server_port}"
        yield state
        running.shutdown()


def test_a_suite_passes_on_a_server_that_finds_the_key_and_fails_where_it_truncates(cli, server, tiny_base):
    command = ["eval", "passkey", "--endpoint", f"{server.url}/v1/", "--tokenizer", tiny_base, "--trials", 4, "--json"]
    done = cli(*command)
    assert done.code == 0 and done.json["results"][0]["correct"] == 4 and server.keys == {f"Bearer {KEY}"}
    server.keeps = 300
    cut = cli(*command, "--min-accuracy", 0)
    assert cut.code == 3 and "the server truncated" in cut.json["failures"][0] and "reading 300 of" in cut.out


def test_recall_is_shown_beside_the_local_score(cli, server, tiny_base, books):
    server.wraps = 20
    done = cli("eval", "recall", "--endpoint", server.url, "--ckpt", tiny_base, "--data", books, "--trials", 1)
    assert done.code == 0 and re.search(r"server at 512 +1/8.*\n.*local at 512 +0/8", done.out)
    assert server.paths[-1] == "/api/generate"


def test_questions_are_asked_of_a_server(cli, server, tiny_base, books, tmp_path):
    (tmp_path / "asked.csv").write_text("document,question,answer\nIt sank in 1912.,When?,1912\nIt sank.,Where?,Oslo\n")
    command = ["eval", "questions", tmp_path / "asked.csv", "--endpoint", server.url, "--tokenizer", tiny_base]
    done = cli(*command, "--data", books, "--json")
    assert done.code == 0 and [trial["correct"] for trial in done.json["trials"]] == [True] * 3 + [False] * 3
    assert cli(*command, "--data", books, "--min-accuracy", 0.6).code == 3


def test_a_key_is_never_shown(cli, server, tiny_base):
    server.status = 401
    for url in (server.url, server.url.replace("//", f"//me:{KEY}@")):
        refused = cli("eval", "passkey", "--endpoint", url, "--tokenizer", tiny_base)
        assert refused.code == 2 and "LONGCTX_API_KEY" in refused.err and KEY not in refused.err + refused.out


@pytest.mark.parametrize(("suite", "message"), [("passkey", "--tokenizer"), ("drift", "needs the model itself")])
def test_what_an_endpoint_cannot_do_is_refused(cli, server, suite, message):
    assert message in cli("eval", suite, "--endpoint", server.url).err


@contextmanager
def engine(name, folder):
    """A real server on a free local port, with the export in `folder`."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    url = f"http://127.0.0.1:{port}"
    own = os.environ | {"OLLAMA_HOST": url, "HOME": str(folder), "OLLAMA_NO_CLOUD": "1"}
    serve = (
        ["serve"] if name == "ollama" else ["-m", folder / "model.gguf", "-c", "512", "--port", str(port), "-np", "1"]
    )
    with subprocess.Popen([name, *serve], env=own, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            for _ in range(300):
                with suppress(httpx.HTTPError):
                    if httpx.get(url + ("/" if name == "ollama" else "/health")).is_success:
                        break
                time.sleep(0.1)
            if name == "ollama":
                subprocess.run(
                    [name, "create", "tiny", "-f", folder / "Modelfile"], env=own, check=True, capture_output=True
                )
            yield url
        finally:
            process.terminate()


@pytest.mark.parametrize("name", ["llama-server", "ollama"])
def test_a_real_engine_reads_whole_prompts_and_renders_the_chat_template(tmp_path, tokenizer, monkeypatch, name):
    if not shutil.which(name):
        pytest.skip(f"{name} is not on PATH; conda-forge has a build of it")
    monkeypatch.setenv("LONGCTX_API_KEY", KEY)
    tokenizer, base = templated(tokenizer), stock(hidden_size=128, vocab_size=403, max_position_embeddings=128)
    # llama-server refuses an answer that is not UTF-8, so only letters can come out.
    base.lm_head.weight.data[[not tokenizer.decode([token]).isalpha() for token in range(403)]] = 0
    folder = checkpoint_of(tmp_path / "ckpt", base, tokenizer, ramp(base))
    longctx.export_checkpoint(folder, tmp_path / "out", "ollama")
    turns = [{"role": role, "content": "the ship"} for role in ("system", "user", "assistant", "user")]
    with engine(name, tmp_path / "out") as url:
        result = longctx.evaluate_endpoint(url, tokenizer=folder, lengths=[500], trials=2)
        body = {"model": result["served_model"], "messages": turns, "max_tokens": 1}
        usage = httpx.post(f"{url}/v1/chat/completions", json=body, timeout=60).json()["usage"]
    assert (result["truncated"], result["notes"]) == (0, [])
    assert usage["prompt_tokens"] == len(tokenizer.apply_chat_template(turns, add_generation_prompt=True)["input_ids"])
