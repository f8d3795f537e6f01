"""A stand-in for the Hugging Face hub on loopback, for the real client to download from."""

import contextlib
import hashlib
import http.server
import json
import re
import threading


class FakeHub(http.server.ThreadingHTTPServer):
  def __init__(self):
    super().__init__(("127.0.0.1", 0), _Handler)
    self.url = f"http://127.0.0.1:{self.server_port}"
    self.repositories = {}  # File contents by name, under "datasets/a/b" or "models/a/b".
    self.requests = []
    self.downloads = []  # The names of the files that were sent.
    self.error_status = None


@contextlib.contextmanager
def serve_hub():
  with FakeHub() as hub:
    threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
    try:
      yield hub
    finally:
      hub.shutdown()


class _Handler(http.server.BaseHTTPRequestHandler):
  def do_GET(self):
    hub, path = self.server, self.path.partition("?")[0]
    hub.requests.append(path)
    repository, name = path.removeprefix("/api/"), None
    if match := re.fullmatch(r"/(datasets/)?([^/]+/[^/]+)/resolve/[^/]+/(.+)", path):
      repository, name = (match[1] or "models/") + match[2], match[3]
    files = hub.repositories.get(repository)
    if hub.error_status or files is None or (name and name not in files):
      self.send_error(hub.error_status or 404)
      return
    commit = hashlib.sha1(repr(files).encode()).hexdigest()
    siblings = [{"rfilename": key, "size": len(content)} for key, content in files.items()]
    listing = {"id": repository.partition("/")[2], "sha": commit, "siblings": siblings}
    body = files[name] if name else json.dumps(listing).encode()
    self.send_response(200)
    self.send_header("Content-Length", len(body))
    self.send_header("ETag", hashlib.sha256(body).hexdigest())
    self.send_header("X-Repo-Commit", commit)
    self.end_headers()
    if self.command == "GET":
      hub.downloads += [name] if name else []
      self.wfile.write(body)

  do_HEAD = do_GET

  def log_message(self, *_):
    pass
