"""Calls a server that admits two calls a second, on gRPC's C core."""
import json
import sys
import time

import grpc

METHOD = "/test.v1.Echo/Unary"  # an empty request is a valid message
RETRY = {"methodConfig": [{"name": [{"service": "test.v1.Echo"}], "retryPolicy": {
    "maxAttempts": 2, "initialBackoff": "0.001s", "maxBackoff": "0.001s",
    "backoffMultiplier": 1, "retryableStatusCodes": ["RESOURCE_EXHAUSTED"]}}]}


def connect(*options):
    channel = grpc.insecure_channel(sys.argv[1], [("grpc.enable_http_proxy", 0), *options])
    grpc.channel_ready_future(channel).result(timeout=10)
    return channel.unary_unary(METHOD)


plain, retrying = connect(), connect(("grpc.service_config", json.dumps(RETRY)))
start = time.monotonic()
plain(b"", timeout=10)
try:
    plain(b"", timeout=10)
except grpc.RpcError as refusal:
    trailers = dict(refusal.trailing_metadata())
    print(refusal.code().name, refusal.details())
    print("pushback", 0 < int(trailers["grpc-retry-pushback-ms"]) <= 626)
    print("details", b"RetryInfo" in trailers["grpc-status-details-bin"])

# With its own backoff of 1 ms, the one retry would be refused too.
retrying(b"", timeout=10)
print("waited", time.monotonic() - start >= 0.5)
