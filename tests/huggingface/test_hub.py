"""Hub ids, against a server in this process that answers as the Hugging Face Hub does."""

import hashlib
import json
import os
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import urlsplit

import pytest
from huggingface_hub import constants
from support.bundles import program, shell
from support.folders import save_text_model

import glowbridge
from glowbridge.frontend.hub import download, download_file, is_hub_id

REVISION = "a" * 40
UNUSED = ["README.md", "modeling.py", "onnx/config.json", "onnx/model.onnx", "tf_model.h5"]
NEEDED = {
    "org/new": ["config.json", "model.safetensors", "tokenizer.json"],
    "org/old": [
        *("config.json", "pytorch_model.bin", "vocab.txt", "modules.json"),
        *("2_Dense/config.json", "2_Dense/pytorch_model.bin"),
    ],
    "org/gated": ["config.json"],
    "org/voices": [],
}


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        parts = urlsplit(self.path).path.removeprefix("/api/models").split("/")[1:]
        name, action = "/".join(parts[:2]), parts[2:3]
        files = {*NEEDED.get(name, ()), *UNUSED, "pytorch_model.bin", "vocab.txt"}
        if name == "org/broken":
            return self.reply(400)
        if name not in NEEDED:
            return self.reply(404, **{"X-Error-Code": "RepoNotFound"})
        if action == ["tree"]:
            tree = [{"type": "file", "path": path, "size": 2, "oid": "0"} for path in files]
            return self.reply(200, tree)
        if action != ["resolve"]:
            return self.reply(200, {"id": name, "sha": REVISION})
        if name == "org/gated":
            return self.reply(401, **{"X-Error-Code": "GatedRepo"})
        tag = hashlib.sha1(self.path.encode()).hexdigest()
        return self.reply(200, ETag=tag, **{"X-Repo-Commit": REVISION})

    def do_HEAD(self):
        self.do_GET()

    def reply(self, status, content=None, **headers):
        body = json.dumps(content or {}).encode()
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **headers}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body * (self.command == "GET"))

    def log_message(self, *_):
        pass


@pytest.fixture(autouse=True)
def server(monkeypatch, tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        address = f"http://127.0.0.1:{server.server_port}"
        template = address + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "ENDPOINT", address)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.chdir(tmp_path)
        yield server
        server.shutdown()


@pytest.mark.parametrize("name", ["org/new", "org/old"])
def test_only_the_needed_files_are_downloaded_and_then_work_offline(name, monkeypatch):
    folder = download(name)
    found = {path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()}
    assert (folder.name, found) == (REVISION, set(NEEDED[name]))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert download(name) == folder


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("org/absent", "no file or folder org/absent.*no such model"),
        ("org/gated", "gated. Accept its terms"),
        ("org/broken", "answered 400"),
        ("org/voices", "has no config.json"),
        ("hf://org/voices/other.onnx", "has no file other.onnx"),
        ("hf://org/gated/onnx/model.onnx", "gated. Accept its terms"),
    ],
)
def test_an_id_that_cannot_be_downloaded_says_why(name, cause):
    with pytest.raises(glowbridge.ModelError, match=cause):
        glowbridge.compile(name)


def test_one_file_is_downloaded_alone():
    path, revision = download_file(Path("hf://org/voices/onnx/model.onnx"))
    assert [*path.parents[1].rglob("*.*")] == [path]
    assert revision == REVISION


def test_without_a_network(server, monkeypatch):
    server.shutdown()
    server.server_close()
    with pytest.raises(glowbridge.ModelError, match="can't be reached"):
        download("org/new")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(glowbridge.ModelError, match="offline mode is on"):
        download("org/new")


def test_a_mistyped_path_is_no_id():
    Path("models").mkdir()
    for path in ("models/bret", "modles/net.onnx", "net.onx", "a/b/c", "/org/new", "../new"):
        with pytest.raises(glowbridge.ModelError, match=r"can't read .*No such file"):
            glowbridge.compile(path)
    assert all(map(is_hub_id, ("gpt2", "timm/resnet18.a1_in1k", "Qwen/Qwen2.5-0.5B")))


@pytest.mark.slow
def test_cmake_and_verify_take_an_id_from_the_cache(tmp_path):
    entry = tmp_path / "cache" / "models--org--tiny"
    labels = {0: "only"}
    save_text_model(
        entry / "snapshots" / REVISION, "bert", "ForSequenceClassification", id2label=labels
    )
    (entry / "refs").mkdir()
    (entry / "refs" / "main").write_text(REVISION)
    (tmp_path / "CMakeLists.txt").write_text(
        "cmake_minimum_required(VERSION 3.18)\nproject(app CXX)\n"
        "find_package(glowbridge REQUIRED)\nglowbridge_add_bundle(net org/tiny --capacity 8)\n"
    )
    command = Path(sys.executable).with_name("glowbridge")
    offline = os.environ | {"HF_HUB_CACHE": str(entry.parent), "HF_HUB_OFFLINE": "1"}
    package = Path(glowbridge.__file__).with_name("cmake")
    flags = [f"-Dglowbridge_DIR={package}", f"-DGLOWBRIDGE_EXECUTABLE={command}"]
    report = shell(program("cmake"), "-S.", "-Bbuild", *flags, env=offline)
    assert "org/tiny was downloaded from the Hugging Face Hub, at revision aaaa" in report
    assert "Compiling org" not in shell(
        program("cmake"), "--build", "build", "-t", "net_main", env=offline
    )
    bundle = tmp_path / "build" / "glowbridge" / "net"
    assert shell("sh", "-c", f"echo good | {bundle}.build/net_main").startswith("only ")
    verify = f"{command} verify {bundle} --model org/tiny 2>&1"
    assert "org/tiny was downloaded" in shell("sh", "-c", verify, env=offline)
