import json
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Lock


class Server(ThreadingHTTPServer):
    """An OpenAI-compatible server.

    `answer` turns a request into a reply, an HTTP status, a status with its body, or a number of seconds to hang.
    """

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        self.requests, self.keys, self.lock, self.busy, self.most_busy = [], set(), Lock(), 0, 0
        self.answer = lambda request: "3"


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        server, request = self.server, json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        with server.lock:
            server.requests.append(request)
            server.keys.add(self.headers["Authorization"])
            server.busy += 1
            server.most_busy = max(server.most_busy, server.busy)
        answer = server.answer(request)
        with server.lock:
            server.busy -= 1
        if isinstance(answer, float):
            time.sleep(answer)
            return
        if isinstance(answer, int):
            answer = answer, {"error": {"message": f"no, {self.headers['Authorization']}"}}
        status, body = (
            (200, {"choices": [{"message": {"content": answer}}]}) if not isinstance(answer, tuple) else answer
        )
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("retry-after-ms", "1")
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    def log_message(self, *_):
        pass
