"""Hub ids, through the real clients against a small hub on loopback."""

import hashlib
import json
import shutil
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

from tests import tiny
from tests.processes import QUICK, environment

COMMIT = "a" * 40


def handler(repositories):
    class Hub(BaseHTTPRequestHandler):
        def do_GET(self):
            path = unquote(urlsplit(self.path).path)
            name = next((name for name in repositories if f"/{name}" in path), None)
            if name is None:
                return self.reply(404, b"", {"X-Error-Code": "RepoNotFound"})
            files = {file.name: file.read_bytes() for file in repositories[name].iterdir()}
            listing = [{"type": "file", "path": file, "size": len(data), "oid": COMMIT} for file, data in files.items()]
            action, _, inside = [*path.partition(name)[2].strip("/").split("/", 2), "", ""][:3]
            if action == "resolve" and inside in files:
                data = files[inside]
                return self.reply(200, data, {"X-Repo-Commit": COMMIT, "ETag": hashlib.sha1(data).hexdigest()})
            if action == "resolve" or (action == "tree" and inside):
                return self.reply(404, b"", {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": COMMIT})
            if action == "paths-info":
                asked = parse_qs(self.rfile.read(int(self.headers["Content-Length"])).decode()).get("paths", [])
                listing = [entry for entry in listing if entry["path"] in asked]
            info = {"id": name, "sha": COMMIT, "siblings": [{"rfilename": file} for file in files]}
            return self.reply(200, json.dumps(listing if action in ("tree", "paths-info") else info).encode(), {})

        do_HEAD = do_POST = do_GET

        def reply(self, status, body, headers):
            self.send_response(status)
            for key, value in (headers | {"Content-Length": len(body)}).items():
                self.send_header(key, str(value))
            self.end_headers()
            self.wfile.write(b"" if self.command == "HEAD" else body)

        def log_message(self, *_):
            pass

    return Hub


def test_eval_takes_its_head_and_its_prompts_from_the_hub(trained, tmp_path):
    shutil.copytree(trained / "head", tmp_path / "head")
    (tmp_path / "set").mkdir()
    for split in ("train", "test"):
        (tmp_path / "set" / f"{split}.jsonl").write_text("".join(f'{{"question": "{split} {n}"}}\n' for n in range(3)))
    server = ThreadingHTTPServer(
        ("127.0.0.1", 0), handler({"lab/head": tmp_path / "head", "lab/set": tmp_path / "set"})
    )
    threading.Thread(target=server.serve_forever, daemon=True).start()
    # datasets would otherwise also ask two other hosts, for a viewer's export and to count the download.
    program = "import datasets.config as c; c.USE_PARQUET_EXPORT = False; from eagle.cli import main; main()"
    settings = {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HOME": str(tmp_path / "cache")}
    settings |= {"HF_UPDATE_DOWNLOAD_COUNTS": "0", "HF_HUB_DISABLE_TELEMETRY": "1"}
    arguments = ["eval", *QUICK, "checkpoint=lab/head", "prompts.path=lab/set", "prompts.split=test", "decode=chain"]
    try:
        command = [sys.executable, "-c", program, *arguments, "decode.max_new_tokens=4", f"out={tmp_path}"]
        done = subprocess.run(command, env=environment(**settings), capture_output=True, text=True, timeout=120)
    finally:
        server.shutdown()
    assert done.returncode == 0, done.stderr
    lines = [json.loads(line) for line in (tmp_path / "generations.jsonl").read_text().splitlines()]
    assert [line["origin"] for line in lines] == [f"lab/set row {n}" for n in (1, 2, 3)]
    assert "test 2" in tiny.tokenizer().decode(lines[2]["prompt_ids"])
