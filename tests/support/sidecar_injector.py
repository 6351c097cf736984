"""A mutating webhook that adds a sidecar to each new pod with the label `inject=true`, as a service mesh does."""

import base64
import contextlib
import json
import ssl
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tests.harness import objects
from tests.harness.waiting import wait_until

INJECT_LABELS = {"inject": "true"}
SIDECAR = objects.build_container("proxy", cpu="500m", memory="512Mi")


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        review = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        patch = json.dumps([{"op": "add", "path": "/spec/containers/-", "value": SIDECAR}]).encode()
        response = {"uid": review.pop("request")["uid"], "allowed": True, "patchType": "JSONPatch"}
        body = json.dumps(review | {"response": response | {"patch": base64.b64encode(patch).decode()}}).encode()
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def run_sidecar_injector(cluster):
    """Webhooks are called in order of name, so Trimtab sees the sidecar only when it is reinvoked."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        tls_context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        cluster.certificate.configure_cert(tls_context)
        server.socket = tls_context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=[0.2], daemon=True).start()
        webhook = {
            "name": "injector.example.com",
            "rules": [{"apiGroups": [""], "apiVersions": ["v1"], "operations": ["CREATE"], "resources": ["pods"]}],
            "objectSelector": {"matchLabels": INJECT_LABELS},
            "clientConfig": {
                "url": f"https://127.0.0.1:{server.server_address[1]}",
                "caBundle": base64.b64encode(cluster.ca.cert_pem.bytes()).decode(),
            },
            "admissionReviewVersions": ["v1"],
            "sideEffects": "None",
        }
        header = {"apiVersion": "admissionregistration.k8s.io/v1", "kind": "MutatingWebhookConfiguration"}
        cluster.api.create(header | {"metadata": {"name": "zone-injector"}, "webhooks": [webhook]})
        probe, url = objects.build_pod("probe", labels=INJECT_LABELS), "/api/v1/namespaces/default/pods?dryRun=All"
        wait_until(lambda: len(cluster.api.request("POST", url, probe)["spec"]["containers"]) == 2)
        try:
            yield
        finally:
            server.shutdown()
