"""A Hugging Face Hub on loopback that serves folders as repos and records what it is asked for.

with FakeHub(tmp_path / "hf_home") as hub:
    commit = hub.add("org/toy", folder)
    hub.activate(monkeypatch)  # for this process
    subprocess.run(command, env=hub.environment())  # for another
"""

import base64
import hashlib
import json
import os
import re
import threading
import time
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

MODEL_INFO = re.compile(r"/api/models/(?P<repo>[^/]+/[^/]+)(?:/revision/(?P<revision>[^/]+))?")
TREE = re.compile(r"/api/models/(?P<repo>[^/]+/[^/]+)/tree/(?P<revision>[^/]+)")
UPLOAD = re.compile(r"/api/models/(?P<repo>[^/]+/[^/]+)/(?P<step>preupload|commit)/main")
FILE = re.compile(r"/(?P<repo>[^/]+/[^/]+)/resolve/(?P<revision>[^/]+)/(?P<file>.+)")


@dataclass
class Request:
    method: str
    path: str
    file: str | None = None
    sent: range = range(0)


@dataclass
class Repo:
    gated: bool = False
    private: bool = False
    commits: dict[str, str] = field(default_factory=dict)
    files: dict[str, dict[str, bytes]] = field(default_factory=dict)


class Clock:
    """Stands in for the module `time`, so that the waits between retries are counted and take no time."""

    def __init__(self):
        self.waited = 0

    def sleep(self, seconds):
        self.waited += seconds

    def monotonic(self):
        return time.monotonic() + self.waited

    def __getattr__(self, name):
        return getattr(time, name)


class FakeHub:
    """Set `status` to answer every request with it, or clear `honours_ranges` to send whole files.

    `fault` takes each request, and may give a status to answer with, "drop" to close the connection with no answer,
    "cut" to close it half way through the body, or "portal" to answer with a web page.
    """

    TOKEN = "hf_fake_token_for_gated_repos"

    def __init__(self, home):
        self.home = Path(home)
        self.repos = {}
        self.requests = []
        self.status = None
        self.fault = lambda request: None
        self.honours_ranges = True
        self.clock = Clock()
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self._server.hub = self
        self.endpoint = f"http://127.0.0.1:{self._server.server_port}"

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *exception):
        self.stop()

    def stop(self):
        """Connections are refused from here on."""
        self._server.shutdown()
        self._server.server_close()

    def add(self, repo_id, folder, revision="main", gated=False):
        """Commits the folder's present contents, points `revision` at the commit, and returns its hash."""
        self.repos.setdefault(repo_id, Repo()).gated = gated
        paths = [path for path in Path(folder).rglob("*") if path.is_file()]
        return self.commit(repo_id, {x.relative_to(folder).as_posix(): x.read_bytes() for x in paths}, revision)

    def latest_files(self, repo_id):
        return self.repos[repo_id].files[self.repos[repo_id].commits["main"]]

    def commit(self, repo_id, files, revision="main"):
        repo = self.repos[repo_id]
        commit = hashlib.sha1(f"{repo_id} {len(repo.files)}".encode()).hexdigest()
        repo.files[commit] = files
        repo.commits |= {revision: commit, commit: commit}
        return commit

    def furthest_byte(self, file):
        """How far into the file anything was sent: 0 if nothing was, and its size if it was downloaded."""
        return max((request.sent.stop for request in self.requests if request.file == file), default=0)

    def environment(self):
        inherited = {name: value for name, value in os.environ.items() if not name.startswith(("HF_", "HUGGING"))}
        return inherited | self._variables()

    def activate(self, monkeypatch):
        """huggingface_hub reads its variables when it is imported, so its constants are patched as well."""
        from huggingface_hub import constants

        monkeypatch.delenv("HF_TOKEN", raising=False)
        for name, value in self._variables().items():
            monkeypatch.setenv(name, value)
        patches = {
            "ENDPOINT": self.endpoint,
            "HUGGINGFACE_CO_URL_TEMPLATE": self.endpoint + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HOME": str(self.home),
            "HF_HUB_CACHE": str(self.home / "hub"),
            "HF_TOKEN_PATH": str(self.home / "token"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_TELEMETRY": True,
        }
        for name, value in patches.items():
            monkeypatch.setattr(constants, name, value)
        for module in ("huggingface_hub.utils._http", "huggingface_hub.file_download"):
            monkeypatch.setattr(f"{module}.time", self.clock)
        monkeypatch.setattr("runtime_loader.checkpoint.hub_requests.time", self.clock)

    def _variables(self):
        return {
            "HF_ENDPOINT": self.endpoint,
            "HF_HOME": str(self.home),
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "NO_PROXY": "127.0.0.1",
            "no_proxy": "127.0.0.1",
        }


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server.hub, urlsplit(self.path).path
        self.record = Request(self.command, path)
        hub.requests.append(self.record)
        route = MODEL_INFO.fullmatch(path) or TREE.fullmatch(path) or FILE.fullmatch(path)
        self.fault = hub.status or hub.fault(self.record)
        if self.fault == "drop":
            return None
        if self.fault == "portal":
            return self.answer(200, body=b"<html>Log in to use this network</html>")
        if isinstance(self.fault, int) or not route:
            return self.answer(self.fault or 404)
        repo = hub.repos.get(route["repo"])
        if repo is None or (repo.private and not self.is_logged_in):
            return self.answer(401, {"X-Error-Code": "RepoNotFound"})
        commit = repo.commits.get(unquote(route["revision"] or "main"))
        if commit is None:
            return self.answer(404, {"X-Error-Code": "RevisionNotFound"})
        if route.re is MODEL_INFO:  # As on the real Hub, a gated repo's file list is public.
            siblings = [{"rfilename": name} for name in repo.files[commit]]
            return self.answer(
                200, body=json.dumps({"id": route["repo"], "sha": commit, "siblings": siblings}).encode()
            )
        if route.re is TREE:
            files = repo.files[commit].items()
            entries = [{"type": "file", "path": name, "size": len(data), "oid": commit} for name, data in files]
            return self.answer(200, body=json.dumps(entries).encode())
        if repo.gated and not self.is_logged_in:
            return self.answer(401, {"X-Error-Code": "GatedRepo"})
        self.record.file = unquote(route["file"])
        return self.send_file(commit, repo.files[commit].get(self.record.file))

    do_HEAD = do_GET

    def do_POST(self):
        """Uploads. Every file is asked for inside the commit, and none through LFS or Xet."""
        hub, path = self.server.hub, urlsplit(self.path).path
        body = self.rfile.read(int(self.headers["Content-Length"]))
        hub.requests.append(record := Request(self.command, path))
        self.fault = hub.status or hub.fault(record)
        if self.fault or not self.is_logged_in:
            return self.answer(self.fault or 401)
        if path == "/api/repos/create":
            return self.create_repo(json.loads(body))
        if not (route := UPLOAD.fullmatch(path)):
            return self.answer(404)
        if route["step"] == "commit":
            return self.commit(route["repo"], map(json.loads, body.splitlines()))
        files = [{"path": x["path"], "uploadMode": "regular", "shouldIgnore": False} for x in json.loads(body)["files"]]
        return self.answer(200, body=json.dumps({"files": files}).encode())

    @property
    def is_logged_in(self):
        return self.headers["Authorization"] == f"Bearer {self.server.hub.TOKEN}"

    def create_repo(self, request):
        hub, repo_id = self.server.hub, f"{request['organization'] or 'me'}/{request['name']}"
        if not (exists := repo_id in hub.repos):
            hub.repos[repo_id] = Repo(private=request.get("private") or request.get("visibility") == "private")
            hub.commit(repo_id, {".gitattributes": b""})
        return self.answer(409 if exists else 200, body=json.dumps({"url": f"{hub.endpoint}/{repo_id}"}).encode())

    def commit(self, repo_id, lines):
        hub = self.server.hub
        files = dict(hub.latest_files(repo_id))
        for line in lines:
            match line["key"], line["value"]:
                case "header", {"parentCommit": parent} if parent != hub.repos[repo_id].commits["main"]:
                    return self.answer(412)
                case "file", file:
                    files[file["path"]] = base64.b64decode(file["content"])
                case "deletedFile", file:
                    del files[file["path"]]
        commit = hub.commit(repo_id, files)
        result = {"commitOid": commit, "commitUrl": f"{hub.endpoint}/{repo_id}/commit/{commit}"}
        return self.answer(200, body=json.dumps(result).encode())

    def send_file(self, commit, data):
        headers = {"X-Repo-Commit": commit}
        if data is None:
            return self.answer(404, headers | {"X-Error-Code": "EntryNotFound"})
        headers["ETag"] = f'"{hashlib.sha256(data).hexdigest()}"'
        status, start, stop = 200, 0, len(data)
        if self.server.hub.honours_ranges and (
            asked := re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers["Range"] or "")
        ):
            status, start, stop = 206, int(asked[1]), min(int(asked[2] or stop) + 1, stop)
            if start >= stop:
                return self.answer(416, {"Content-Range": f"bytes */{len(data)}"})
            headers["Content-Range"] = f"bytes {start}-{stop - 1}/{len(data)}"
        if self.command == "GET":
            self.record.sent = range(start, stop)
        return self.answer(status, headers, data[start:stop])

    def answer(self, status, headers=None, body=b""):
        self.send_response(status)
        for name, value in {**(headers or {}), "Content-Length": len(body)}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body[: len(body) // 2] if self.fault == "cut" else body)

    def log_message(self, *arguments):
        pass
