"""Against a server on loopback that drops connections."""

import hashlib
import io
import tarfile
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import numpy as np
import pytest

from fscil_jax import UserError
from fscil_jax.data.sources import downloads

CONTENT = np.random.default_rng(0).bytes(2**20)


@pytest.fixture
def site(monkeypatch):
    with tarfile.open(fileobj=(packed := io.BytesIO()), mode="w") as archive:
        (member := tarfile.TarInfo("set/file")).size = len(CONTENT)
        archive.addfile(member, io.BytesIO(CONTENT))
    site = SimpleNamespace(body=packed.getvalue(), sends=[], resumes=True, starts=[])

    class Flaky(BaseHTTPRequestHandler):
        def do_GET(self):
            start = int(self.headers.get("Range", "bytes=0-")[6:-1]) * site.resumes
            site.starts.append(start)
            sent = site.sends.pop(0) if site.sends else len(site.body)
            if sent in (404, 503):
                return self.send_error(sent)
            self.send_response(206 if start else 200)
            self.send_header("Content-Length", len(site.body) - start)
            self.end_headers()
            self.wfile.write(site.body[start : start + sent])

    server = ThreadingHTTPServer(("127.0.0.1", 0), Flaky)
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    entry = {
        "url": f"http://127.0.0.1:{server.server_port}/set.tar?download=1",
        "checksum": f"md5:{hashlib.md5(site.body).hexdigest()}",
    }
    monkeypatch.setattr(downloads, "manifest", lambda: {"archives": {"set": entry}})
    yield site
    server.shutdown()
    server.server_close()


def fetched(folder):
    downloads.archive("set", folder / "set", "")
    return (folder / "set/file").read_bytes()


def test_it_resumes_as_often_as_each_try_brings_more(site, tmp_path):
    site.sends = [2**17] * 7 + [503]
    assert fetched(tmp_path) == CONTENT
    assert site.starts == [2**17 * n for n in (0, 1, 2, 3, 4, 5, 6, 7, 7)]


def test_a_server_that_cannot_resume_starts_again(site, tmp_path):
    site.sends, site.resumes = [2**17], False
    assert fetched(tmp_path) == CONTENT


def test_it_gives_up_and_the_next_command_continues(site, tmp_path):
    site.sends = [2**18] + [0] * (downloads.TRIES - 1)
    with pytest.raises(UserError, match=r"failed .* save the archive as .*set\.tar"):
        fetched(tmp_path)
    assert fetched(tmp_path) == CONTENT and site.starts[-1] == 2**18


def test_a_missing_file_is_asked_for_once(site, tmp_path):
    site.sends = [404]
    with pytest.raises(UserError, match="HTTP 404"):
        fetched(tmp_path)
    assert len(site.starts) == 1


def test_an_archive_placed_by_hand_is_checked_used_and_kept(site, tmp_path):
    (tmp_path / "set.tar").write_bytes(site.body[:-1])
    with pytest.raises(UserError, match="does not have the checksum"):
        fetched(tmp_path)
    (tmp_path / "set.tar").write_bytes(site.body)
    assert fetched(tmp_path) == CONTENT and (tmp_path / "set.tar").exists() and not site.starts
