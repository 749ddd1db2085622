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
from longctx.evals.server import Server

KEY = "not-a-real-key"


@pytest.fixture
def server(tokenizer, monkeypatch):
    """It answers with the first long number in what it keeps of a prompt."""
    monkeypatch.setenv("LONGCTX_API_KEY", KEY)
    state = SimpleNamespace(keeps=10**6, wraps=0, status=200, paths=[], keys=set(), odd={}, waits=[])
    state.echo = lambda prompt, text: text
    monkeypatch.setattr("longctx.evals.server.time", SimpleNamespace(sleep=state.waits.append, time=lambda: 0))

    class Handler(BaseHTTPRequestHandler):
        def reply(self, body):
            state.paths.append(self.path)
            state.keys.add(self.headers["Authorization"])
            status, headers, body = state.odd.get(len(state.paths), (state.status, {}, body))
            self.send_response(status)
            for header in headers.items():
                self.send_header(*header)
            self.end_headers()
            self.wfile.write(json.dumps(body if status == 200 else {"error": f"bad key {KEY}"}).encode())

        def do_GET(self):
            self.reply({"data": [{"id": "/no/such/model"}]})

        def do_POST(self):
            prompt = json.loads(self.rfile.read(int(self.headers["Content-Length"])))["prompt"]
            ids = tokenizer.encode(prompt)
            text = " " + "".join(re.findall(r"\d{4,}", tokenizer.decode(ids[-state.keeps :]))[:1])
            read, text = min(len(ids), state.keeps), state.echo(prompt, text)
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


def test_progress_is_shown_between_the_replies_on_one_document(cli, server, tiny_base, books, monkeypatch):
    monkeypatch.setattr("longctx.runtime.console._LINE_EVERY_SECONDS", 0)
    done = cli("eval", "recall", "--endpoint", server.url, "--tokenizer", tiny_base, "--data", books, "--trials", 1)
    assert re.findall(r"recall: (\d+)%.*document 1 of 1", done.err) == ["25", "38", "50", "62", "75", "88", "100"]


def passkey(server, tiny_base):
    """The first request is a probe, the next three are controls, and the trials follow."""
    return longctx.evaluate_endpoint(server.url, tokenizer=tiny_base, served_model="tiny", trials=4)


@pytest.mark.parametrize("spacing", [str, lambda prompt: f"<s> {' '.join(prompt.split())}"])
def test_only_the_text_after_an_echo_is_scored(server, tiny_base, spacing):
    server.echo = lambda prompt, _: spacing(prompt)
    assert passkey(server, tiny_base)["results"][0]["correct"] == 0
    server.echo = lambda prompt, text: spacing(prompt) + text
    found = passkey(server, tiny_base)
    assert found["results"][0]["correct"] == 4 and "repeats the prompt" in found["notes"][0]


def test_an_echo_that_cannot_be_told_from_new_text_is_not_scored(server, tiny_base):
    server.echo = lambda prompt, _: prompt.upper()
    with pytest.raises(longctx.LongctxError, match="not all are new"):
        passkey(server, tiny_base)


def test_a_busy_server_is_asked_again_when_it_says(server, tiny_base):
    dated = {"Retry-After": "Thu, 01 Jan 1970 00:00:09 GMT"}
    server.odd = {5: (429, {"Retry-After": "7"}, {}), 6: (503, {}, {}), 7: (503, dated, {})}
    assert passkey(server, tiny_base)["passed"] and server.waits == [7, 2, 9]


@pytest.mark.parametrize(
    ("reply", "reason"),
    [
        ((503, {}, {}), "answered 503"),
        ((429, {"Retry-After": "3600"}, {}), "a wait of 3,600 seconds"),
        ((200, {}, {"error": "overloaded", "choices": [{"text": ""}]}), "overloaded"),
        ((200, {}, {"choices": [{"text": None}]}), "not of the usual form"),
        ((200, {}, {"choices": [{"text": "\ud83d"}]}), "half of a surrogate pair"),
        ((200, {}, [5]), "not of the usual form"),
    ],
)
def test_a_servers_fault_is_named_and_the_finished_trials_are_kept(server, tiny_base, reply, reason):
    server.odd = dict.fromkeys(range(7, 99), reply)
    found = passkey(server, tiny_base)
    assert [found["results"][0][key] for key in ("correct", "trials")] == [2, 2] and found["unanswered"] == 2
    (failure,) = found["failures"]
    assert "the server's fault" in failure and reason in failure


@pytest.mark.parametrize("usage", [{"prompt_tokens": 0}, {"prompt_tokens": "many"}, "none"])
def test_a_count_that_makes_no_sense_is_not_truncation(server, tiny_base, usage):
    server.odd = dict.fromkeys(range(99), (200, {}, {"choices": [{"text": " no"}], "usage": usage}))
    found = passkey(server, tiny_base)
    assert found["truncated"] == 0 and "does not say how many tokens" in found["notes"][0]


def test_loopback_goes_direct_and_no_proxy_reads_openais_key(server, monkeypatch):
    """The test's server is the proxy too, which is sent whole addresses."""
    for name in ("LONGCTX_API_KEY", "NO_PROXY", "no_proxy"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("http_proxy", server.url)
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    Server("http://model.invalid")
    assert (server.paths, server.keys) == (["http://model.invalid/v1/models"], {None})
    Server(server.url.replace("127.0.0.1", "localhost"))
    assert server.paths[1:] == ["/v1/models"] and f"Bearer {KEY}" in server.keys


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
