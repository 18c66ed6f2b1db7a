"""As much of the Hugging Face hub as a download needs, on loopback."""

import hashlib
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from unittest import mock
from urllib.parse import unquote, urlsplit

from huggingface_hub import constants


def _digest(content):
    return hashlib.sha1(content).hexdigest()


class MockHub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.refs = {}  # commits, by repo and by branch or commit
        self.commits = {}  # files, by commit and path
        self.downloads = set()  # repo, commit and path
        self.after_lookup = lambda repo: None  # runs whenever a branch has been resolved

    def push(self, repo, folder, branch="main"):
        commit = _digest(str(len(self.commits)).encode())
        paths = filter(Path.is_file, Path(folder).rglob("*"))
        self.commits[commit] = {str(path.relative_to(folder)): path.read_bytes() for path in paths}
        self.refs[repo, branch] = self.refs[repo, commit] = commit
        return commit


@contextmanager
def mock_hub(cache):
    """This process uses it, and `cache` as the hub's own cache."""
    with MockHub() as hub:
        threading.Thread(target=hub.serve_forever, args=[0.01], daemon=True).start()
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, hub.url)
        settings = {"ENDPOINT": hub.url, "HUGGINGFACE_CO_URL_TEMPLATE": template}
        settings |= {"HF_HUB_CACHE": str(cache), "HF_HUB_OFFLINE": False}
        try:
            with mock.patch.multiple(constants, HF_HUB_DISABLE_TELEMETRY=True, **settings):
                yield hub
        finally:
            hub.shutdown()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, route = self.server, urlsplit(self.path).path.removeprefix("/api/models")
        _, owner, name, kind, ref, path = map(unquote, (route + "/" * 4).split("/", 5))
        repo, path = f"{owner}/{name}", path.rstrip("/")
        commit = hub.refs.get((repo, ref or "main"))
        if not commit:
            return self._send(404, b"", {"X-Error-Code": "RevisionNotFound"})
        files = hub.commits[commit]
        if kind == "resolve":
            hub.downloads.add((repo, commit, path))
            return self._send(
                200, files[path], {"X-Repo-Commit": commit, "ETag": _digest(files[path])}
            )
        if kind == "tree":
            body = [
                {"type": "file", "path": path, "size": len(content), "oid": _digest(content)}
                for path, content in files.items()
            ]
        else:
            body = {"id": repo, "sha": commit, "siblings": [{"rfilename": each} for each in files]}
            hub.after_lookup(repo)
        return self._send(200, json.dumps(body).encode(), {})

    def do_HEAD(self):
        self.do_GET()

    def log_message(self, *arguments):
        pass

    def _send(self, status, body, headers):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)
