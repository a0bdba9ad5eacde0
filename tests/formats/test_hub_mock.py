"""Push and load through the real `huggingface_hub` client, against a Hub of our own on this machine."""

import base64
import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import torch
from huggingface_hub import constants
from tiny import random_pattern

from flexdkv import Pattern


class Hub(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        if self.path == "/api/repos/create":
            repo = json.loads(body)
            self.server.created.append(repo)
            reply = {"url": f"{constants.ENDPOINT}/{repo['organization'] or 'me'}/{repo['name']}"}
        elif "/preupload/" in self.path:
            files = json.loads(body)["files"]
            reply = {"files": [{**file, "uploadMode": "regular", "shouldIgnore": False} for file in files]}
        else:
            repo = self.path.removeprefix("/api/models/").split("/commit/")[0]
            for item in map(json.loads, body.splitlines()):
                if item["key"] == "file":
                    address = f"/{repo}/resolve/main/{item['value']['path']}"
                    self.server.files[address] = base64.b64decode(item["value"]["content"])
            reply = {"commitUrl": f"{constants.ENDPOINT}/{repo}/commit/1", "commitOid": "1"}
        self.answer(200, json.dumps(reply).encode())

    def do_GET(self):
        if (content := self.server.files.get(self.path)) is None:
            return self.answer(404, b"", {"X-Error-Code": "RepoNotFound"})
        digest = hashlib.sha1(content).hexdigest()
        self.answer(200, content, {"ETag": digest, "X-Repo-Commit": digest})

    do_HEAD = do_GET

    def answer(self, status, content, headers=()):
        self.send_response(status)
        for name, value in {"Content-Length": len(content), **dict(headers)}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content)

    def log_message(self, *arguments):
        pass


@pytest.fixture
def hub(monkeypatch, tmp_path):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    server.files, server.created = {}, []
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    endpoint = f"http://127.0.0.1:{server.server_port}"
    settings = {
        "ENDPOINT": endpoint,
        "HUGGINGFACE_CO_URL_TEMPLATE": endpoint + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_HUB_CACHE": str(tmp_path / "cache"),
        "HF_HUB_OFFLINE": False,
        "HF_HUB_DISABLE_TELEMETRY": True,
    }
    for name, value in settings.items():
        monkeypatch.setattr(constants, name, value)
    monkeypatch.setenv("HF_TOKEN", "made-up")
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    yield server
    server.shutdown()
    server.server_close()


def test_a_pushed_pattern_loads_by_name(hub):
    first, second = random_pattern(seed=0), random_pattern(seed=1)
    assert first.push_to_hub("tiny", private=True).endswith("/me/tiny/commit/1")
    assert hub.created[0]["visibility"] == "private"
    assert torch.equal(Pattern.load("me/tiny").scores, first.scores)

    second.push_to_hub("me/tiny", filename="long.safetensors")
    assert torch.equal(Pattern.load("me/tiny", filename="long.safetensors").scores, second.scores)
    second.push_to_hub("me/tiny")
    assert torch.equal(Pattern.load("me/tiny").scores, second.scores)


def test_a_name_that_is_nowhere_says_so(hub):
    with pytest.raises(FileNotFoundError, match="me/absent is not a local file, and the Hub gave no"):
        Pattern.load("me/absent")
