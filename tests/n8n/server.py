"""A real n8n on loopback, with every call to the outside turned off, driven as its editor drives it."""

import contextlib
import json
import os
import signal
import sqlite3
import subprocess

import aiohttp
import yaml

from tests.n8n.workflows import FOLDER, NAMES, Workflow
from tests.support.ports import free_port
from tests.support.rig import until

OFF = """DIAGNOSTICS VERSION_NOTIFICATIONS VERSION_NOTIFICATIONS_WHATS_NEW TEMPLATES DYNAMIC_BANNERS PERSONALIZATION
    HIRING_BANNER LICENSE_AUTO_RENEW VERIFIED_PACKAGES UNVERIFIED_PACKAGES AI AI_GATEWAY PYTHON"""
MODULES_OFF = """mcp-registry instance-ai agents otel external-secrets source-control quick-connect
    workflow-builder chat-hub insights"""
OWNER = {
    "email": "owner@example.test",
    "firstName": "Test",
    "lastName": "Owner",
    "password": "Only-for-tests-1",
}


class N8n:
    """Entering installs the packed node, imports the shipped files and starts the server. Then await `sign_in`."""

    def __init__(self, folder):
        self.folder = folder
        self.log_file = folder / "n8n.log"
        self._headers = {}

    def __enter__(self):
        port, broker_port = free_port(), free_port()
        self.url = f"http://127.0.0.1:{port}"
        self._environment = {f"N8N_{name}_ENABLED": "false" for name in OFF.split()} | {
            "PATH": os.environ["PATH"],
            "HOME": str(self.folder),
            "N8N_USER_FOLDER": str(self.folder),
            "N8N_DISABLED_MODULES": ",".join(MODULES_OFF.split()),
            "N8N_LICENSE_DETACH_FLOATING_ON_SHUTDOWN": "false",
            "N8N_COMMUNITY_PACKAGES_REGISTRY": self.url,  # it has nothing to fetch
            "N8N_SECURE_COOKIE": "false",
            "N8N_HOST": "127.0.0.1",
            "N8N_LISTEN_ADDRESS": "127.0.0.1",
            "N8N_PORT": str(port),
            "N8N_RUNNERS_BROKER_LISTEN_ADDRESS": "127.0.0.1",
            "N8N_RUNNERS_BROKER_PORT": str(broker_port),
        }
        compose = yaml.safe_load((FOLDER.parent / "compose.yaml").read_text())
        self._environment |= compose["services"]["n8n"]["environment"]
        packed = FOLDER / "n8n-nodes-sendledger.tgz"
        install = ["npm", "install", "--offline", "--legacy-peer-deps", "--no-audit", "--no-update-notifier"]
        self._call(*install, "--prefix", self.folder / ".n8n/nodes", packed)
        (self.folder / "shipped.json").write_text(json.dumps([Workflow(name).document for name in NAMES]))
        self._call("n8n", "import:workflow", f"--input={self.folder / 'shipped.json'}")
        self.start()
        return self

    def __exit__(self, *_):
        self.kill()

    def _call(self, *command):
        finished = subprocess.run(command, env=self._environment, capture_output=True, text=True)
        assert finished.returncode == 0, finished.stdout + finished.stderr

    def start(self):
        with self.log_file.open("wb") as log:
            self._process = subprocess.Popen(
                ["n8n", "start"], env=self._environment, stdout=log, stderr=log, start_new_session=True
            )

    def kill(self):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)  # with its task runner
        self._process.wait()

    async def ready(self):
        await until(lambda: "Editor is now" in self.log_file.read_text() or self._process.poll(), 300)
        assert self._process.poll() is None, self.log_file.read_text()

    async def sign_in(self):
        await self.ready()
        async with aiohttp.request("POST", f"{self.url}/rest/owner/setup", json=OWNER) as reply:
            self.session = reply.cookies["n8n-auth"].value
        self._headers["Cookie"] = f"n8n-auth={self.session}"
        scopes = await self.call("GET", "rest/api-keys/scopes")
        made = await self.call(
            "POST", "rest/api-keys", {"label": "tests", "scopes": scopes, "expiresAt": None}
        )
        self.api_key = self._headers["X-N8N-API-KEY"] = made["rawApiKey"]

    async def call(self, method, path, body=None):
        async with aiohttp.request(method, f"{self.url}/{path}", json=body, headers=self._headers) as reply:
            assert reply.ok, await reply.text()
            answer = await reply.json()
        return answer if "id" in answer else answer["data"]

    async def save(self, workflow, credentials):
        """`credentials` has the data of each one that its nodes name."""
        made = {}
        for node in workflow.nodes.values():
            for kind, wanted in node.get("credentials", {}).items():
                if (name := wanted["name"]) not in made:
                    body = {"name": name, "type": kind, "data": credentials[name]}
                    made[name] = await self.call("POST", "rest/credentials", body)
                wanted["id"] = made[name]["id"]
        return await self.call(
            "POST", "rest/workflows", {k: v for k, v in workflow.document.items() if k != "id"}
        )

    @contextlib.asynccontextmanager
    async def published(self, saved):
        await self.call("POST", f"rest/workflows/{saved['id']}/activate", {"versionId": saved["versionId"]})
        try:
            yield
        finally:
            await self.call("POST", f"api/v1/workflows/{saved['id']}/deactivate")

    async def run(self, saved, trigger="Start"):
        body = {"triggerToStartFrom": {"name": trigger}}
        started = await self.call("POST", f"rest/workflows/{saved['id']}/run", body)

        async def ended():
            found = await self.call("GET", f"api/v1/executions/{started['executionId']}?includeData=true")
            return found["stoppedAt"] and Execution(found)

        return await until(ended, 120)

    def sql(self, statement, *values):
        """On n8n's own database."""
        with contextlib.closing(sqlite3.connect(self.folder / ".n8n/database.sqlite", timeout=30)) as db, db:
            return db.execute(statement, values).fetchall()

    def remembers(self, saved):
        """Whether the workflow's trigger has stored its place. Publishing goes on after its answer."""
        return self.sql("SELECT 1 FROM poller_state WHERE workflowId = ? AND cursor <> '{}'", saved["id"])

    async def executions(self, saved):
        """Those that have ended, oldest first."""
        found = await self.call("GET", f"api/v1/executions?workflowId={saved['id']}&includeData=true")
        return [Execution(run) for run in reversed(found) if run["stoppedAt"]]

    async def post(self, path, **options):
        """The status. A published workflow's address takes a moment to appear."""

        async def status():
            async with aiohttp.request("POST", f"{self.url}/{path}", **options) as reply:
                return reply.status != 404 and reply.status

        return await until(status)


class Execution:
    def __init__(self, found):
        self._result = found["data"]["resultData"]
        self.error = self._result.get("error", {}).get("message")

    def items(self, node, output=0, part="json"):
        runs = self._result["runData"].get(node, [])
        return [item.get(part) for run in runs for item in run["data"]["main"][output]]

    def milliseconds(self, node):
        return sum(run["executionTime"] for run in self._result["runData"][node])

    def outcomes(self, node="Send"):
        assert self.error is None
        return [item.get("sendledger", item)["outcome"] for item in self.items(node)]
