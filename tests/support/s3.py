"""moto's S3 server on loopback, which counts what it sends and can be told to fail."""

import contextlib
import threading
from dataclasses import dataclass, field

import fsspec
import s3fs
from moto.moto_server.werkzeug_app import DomainDispatcherApplication, create_backend_app
from werkzeug.serving import WSGIRequestHandler, make_server


@dataclass
class Server:
    sent: list = field(default_factory=list)  # the path and the size of each answer
    copies: list = field(default_factory=list)  # the paths that it was asked to copy to
    fails = None  # given a request's environment, says whether to answer 503

    def __post_init__(self):
        self._moto = DomainDispatcherApplication(create_backend_app)

    def __call__(self, request, start_response):
        if self.fails and self.fails(request):
            request["wsgi.input"].read(int(request.get("CONTENT_LENGTH") or 0))
            start_response("503 Slow Down", [("Content-Type", "application/xml")])
            body = b"<Error><Code>SlowDown</Code><Message>Please reduce your request rate.</Message></Error>"
            return [] if request["REQUEST_METHOD"] == "HEAD" else [body]
        body = b"".join(self._moto(request, start_response))
        self.sent.append((request["PATH_INFO"], len(body)))
        self.copies += [request["PATH_INFO"]] * ("HTTP_X_AMZ_COPY_SOURCE" in request)
        return [body]


class Silent(WSGIRequestHandler):
    def log(self, *args):
        pass


@contextlib.contextmanager
def serving():
    """Inside, every s3:// URL in this process leads to the server."""
    server = Server()
    listener = make_server("127.0.0.1", 0, server, threaded=True, request_handler=Silent)
    threading.Thread(target=listener.serve_forever, daemon=True).start()
    retries, s3fs.S3FileSystem.retries = s3fs.S3FileSystem.retries, 1
    fsspec.config.conf["s3"] = {
        "endpoint_url": f"http://127.0.0.1:{listener.port}",
        "key": "dummy",
        "secret": "dummy",
        "client_kwargs": {"region_name": "eu-west-1"},
        "config_kwargs": {"retries": {"total_max_attempts": 1}, "proxies": {}, "read_timeout": 240},
    }
    try:
        yield server
    finally:
        del fsspec.config.conf["s3"]
        s3fs.S3FileSystem.retries = retries
        s3fs.S3FileSystem.clear_instance_cache()
        listener.shutdown()
