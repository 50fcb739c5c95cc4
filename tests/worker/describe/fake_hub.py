"""As much of the Hugging Face Hub as its client needs, on loopback. Each sub-folder is a repository."""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

COMMIT = "0123456789" * 4
OLD_COMMIT = "abcdef0123" * 4  # The tag `old`, whose files are in the folder NAME@old.


class FakeHub(ThreadingHTTPServer):
    def __init__(self, root):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.root, self.url = root, f"http://127.0.0.1:{self.server_port}"
        self.status = 200
        self.downloaded = set()
        """The files that were fetched whole."""
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def __exit__(self, *exception):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        path = unquote(urlsplit(self.path).path)
        match = re.fullmatch(r"(/api/models)?/owner/([^/]+)(?:/(\w+)/([^/]+)(?:/(.*))?)?", path)
        if not match or not (self.server.root / match[2]).is_dir():
            return self.reply(404, headers={"X-Error-Code": "RepoNotFound"})
        if self.server.status != 200:
            return self.reply(self.server.status)
        _, name, action, revision, file = match.groups()
        folder, self.commit = self.server.root / name, COMMIT
        if revision in ("old", OLD_COMMIT):
            folder, self.commit = self.server.root / f"{name}@old", OLD_COMMIT
        elif revision not in (None, "main", COMMIT):
            return self.reply(404, headers={"X-Error-Code": "RevisionNotFound"})
        files = {str(each.relative_to(folder)): each for each in folder.rglob("*") if each.is_file()}
        if action == "resolve":
            if name.startswith("gated"):  # Its listing is public, as on the real Hub.
                return self.reply(403, headers={"X-Error-Code": "GatedRepo"})
            return self.send_file(file, files)
        entries = [
            {"type": "file", "path": name, "size": each.stat().st_size, "oid": _digest(each.read_bytes())}
            for name, each in files.items()
        ]
        info = {
            "id": f"owner/{name}",
            "sha": self.commit,
            "siblings": [{"rfilename": name} for name in files],
        }
        self.reply(200, json.dumps(entries if action == "tree" else info).encode())

    do_HEAD = do_GET

    def send_file(self, name, files):
        if name not in files:
            return self.reply(404, headers={"X-Error-Code": "EntryNotFound"})
        content = files[name].read_bytes()
        headers = {"ETag": f'"{_digest(content)}"', "X-Repo-Commit": self.commit}
        if span := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
            return self.reply(206, content[int(span[1]) : int(span[2]) + 1], headers)
        if self.command == "GET":
            self.server.downloaded.add(name)
        self.reply(200, content, headers)

    def reply(self, status, body=b"", headers=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *arguments):
        pass


def _digest(content):
    return hashlib.sha1(content).hexdigest()
