#!/usr/bin/env python3
"""Stands in for `orihon keygen`, `worker` and a front, on a model of two layers.

Like the real ones, a node meets only its peers, whom they know, and who dials it with its key.
"""

import argparse
import json
import secrets
import sys
import threading
import time
from contextlib import suppress
from http.client import HTTPConnection, HTTPException
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

parser = argparse.ArgumentParser()
parser.add_argument("command", choices=["keygen", "worker", "serve"])
parser.add_argument("subject")
parser.add_argument("--peer", action="append", default=[])
for name in ["--layers", "--swarm-key", "--host", "--port", "--device", "--threads"]:
    parser.add_argument(name)
options = parser.parse_args()

if options.command == "keygen":
    with open(options.subject, "x") as file:
        file.write(secrets.token_hex(32) + "\n")
    sys.exit()

key = Path(options.swarm_key).read_text()
known, reachable = set(options.peer), {}
layers = None


def gossip():
    for peer in known - {address}:
        connection = HTTPConnection(peer, timeout=5)
        spans = None
        with suppress(OSError, HTTPException, ValueError):
            connection.request("PUT", "/", json.dumps([key, layers and address]))
            spans, others = json.load(connection.getresponse())
            known.update(others)
        connection.close()
        reachable[peer] = spans


class Handler(BaseHTTPRequestHandler):
    def do_PUT(self):
        their_key, worker = json.loads(self.rfile.read(int(self.headers["content-length"])))
        if their_key == key:
            known.update([worker] if worker else [])
            self.reply(200, [layers, list(known)])

    def do_GET(self):
        self.rfile.read(int(self.headers["content-length"] or 0))
        has_chain = {"0..1", "1..2"} <= set(reachable.values())
        self.reply(200 if has_chain else 503, {"choices": [{"text": "fake"}]})

    do_POST = do_GET

    def reply(self, status, body):
        self.send_response(status)
        self.send_header("content-type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    def log_message(self, *_):
        pass


server = ThreadingHTTPServer((options.host, int(options.port)), Handler)
address = f"{options.host}:{server.server_port}"
gossip()
if options.command == "worker":
    least_covered = min(["0..1", "1..2"], key=list(reachable.values()).count)
    layers = least_covered if options.layers == "auto" else options.layers
threading.Thread(target=server.serve_forever, daemon=True).start()
ready = f"serving layers {layers} on " if layers else "listening on http://"
print(ready + address, file=sys.stderr, flush=True)
while True:
    gossip()
    time.sleep(0.3)
