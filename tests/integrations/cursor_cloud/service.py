"""A loopback fake of the Cloud Agents API v1, written from its reference. Agents push to a bare repository."""

import json
import re
import subprocess
import threading
from contextlib import suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, quote, urlsplit

KEY = "crsr_test-key"
ROUTES = {
    "create": "POST /v1/agents",
    "agent": "GET /v1/agents/([^/]+)",
    "follow_up": "POST /v1/agents/([^/]+)/runs",
    "run": "GET /v1/agents/([^/]+)/runs/([^/]+)",
    "stream": "GET /v1/agents/([^/]+)/runs/([^/]+)/stream",
    "cancel": "POST /v1/agents/([^/]+)/runs/([^/]+)/cancel",
    "usage": "GET /v1/agents/([^/]+)/usage",
    "artifacts": "GET /v1/agents/([^/]+)/artifacts",
    "download": "GET /v1/agents/([^/]+)/artifacts/download",
    "presigned": "GET /presigned",
}
UNANSWERED = "carried out, and then the connection closes"
UNHEARD = "the connection closes first"
DROPPED = "a stream that ends after its first events"


def error(status, code, headers=None, **more):
    return status, {"error": {"code": code, "message": f"about {code}", **more}}, headers or {}


@dataclass
class Turn:
    """What the agent does in one run."""

    script: str = ""  # run in its clone, which is then committed and pushed
    text: str = "done"
    ending: str = "FINISHED"
    error: dict | None = None
    held: bool = False  # it runs until `Service.release`
    cents: float | None = None


@dataclass
class Run:
    id: str
    agent: dict
    turn: Turn
    status: str = "RUNNING"
    ended: threading.Event = field(default_factory=threading.Event)


@dataclass
class Request:
    route: str
    headers: object
    query: dict
    body: dict | None


class Service:
    def __init__(self, home, env):
        self.home, self.env = home, env
        self.bare = home / "remote.git"
        self.turns = []
        self.faults = {}  # route: what its next requests meet
        self.files = {}  # artifacts
        self.placed_on = None
        self.agents, self.runs, self.requests = {}, {}, []
        self._lock = threading.RLock()
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._server.service = self
        self.host = f"127.0.0.1:{self._server.server_port}"
        self.repo = f"https://{self.host}/team/app"
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()

    def close(self):
        for run in self.runs.values():
            run.ended.set()
        self._server.shutdown()
        self._server.server_close()

    def seen(self, route):
        return [request for request in self.requests if request.route == route]

    def statuses(self):
        return [run.status for run in self.runs.values()]

    def release(self):
        with self._lock:
            for run in self.runs.values():
                if run.status == "RUNNING":
                    self._finish(run)

    def answer(self, request, ids):
        with self._lock:
            if request.route != "presigned" and request.headers["Authorization"] != f"Bearer {KEY}":
                return error(401, "unauthorized")
            if ids and ids[0] not in self.agents:
                return error(404, "agent_not_found")
            subject = [self.runs[ids[1]] if ids[1:] else self.agents[ids[0]]] if ids else []
            return getattr(self, f"_{request.route}")(request, *subject)

    def _create(self, request):
        name = request.body["agentId"]
        if not re.fullmatch(r"bc-[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}", name):
            return error(400, "validation_error")
        if name in self.agents:
            return error(409, "agent_id_conflict")
        env = self.placed_on or request.body.get("env", {"type": "cloud"})
        agent = {"id": name, "status": "ACTIVE", "env": env, "url": f"http://{self.host}/agents/{name}"}
        self.agents[name] = agent
        repo = request.body["repos"][0]
        start = f"refs/pull/{repo['prUrl'].rpartition('/')[2]}/head" if "prUrl" in repo else repo["startingRef"]
        self._shell(f"git init -q {name}; cd {name}; git pull -q '{self.bare}' {start}", self.home)
        run = self._start(agent)
        return 201, {"agent": agent, "run": run}

    def _follow_up(self, request, agent):
        if self.runs[agent["latestRunId"]].status == "RUNNING":
            return error(409, "agent_busy")
        return 201, {"run": self._start(agent)}

    def _start(self, agent):
        run = Run(f"run-{len(self.runs) + 1}", agent, self.turns.pop(0) if self.turns else Turn())
        self.runs[run.id], agent["latestRunId"] = run, run.id
        if not run.turn.held:
            self._finish(run)
        return {"id": run.id, "agentId": agent["id"], "status": "CREATING"}

    def _finish(self, run):
        if run.turn.script:
            branch = run.agent.setdefault("branch", f"cursor/{run.id}")
            push = f"git add -A; git commit -qm work; git push -q '{self.bare}' HEAD:refs/heads/{branch}"
            self._shell(f"{run.turn.script}; {push}", self.home / run.agent["id"])
        run.status = run.turn.ending
        run.ended.set()

    def _shell(self, script, folder):
        subprocess.run(["bash", "-ec", script], cwd=folder, env=self.env, check=True)

    def _agent(self, request, agent):
        return 200, agent

    def _run(self, request, run):
        body = {"id": run.id, "status": run.status}
        if run.status == "FINISHED":
            body["result"] = run.turn.text
        if run.turn.error:
            body["error"] = run.turn.error
        if branch := run.agent.get("branch"):
            body["git"] = {"branches": [{"repoUrl": self.repo.removeprefix("https://"), "branch": branch}]}
        return 200, body

    def _stream(self, request, run):
        return 200, run

    def _cancel(self, request, run):
        if run.status != "RUNNING":
            return error(409, "run_not_cancellable")
        run.status = "CANCELLED"
        run.ended.set()
        return 200, {"id": run.id}

    def _usage(self, request, agent):
        usage = {"inputTokens": 100, "outputTokens": 20, "cacheWriteTokens": 3, "cacheReadTokens": 7}
        run = self.runs[request.query["runId"][0]]
        cost = {} if run.turn.cents is None else {"cost": {"rawCostCents": 999, "chargedCents": run.turn.cents}}
        return 200, {"totalUsage": dict.fromkeys(usage, 9999), "runs": [{"id": run.id, "usage": usage, **cost}]}

    def _artifacts(self, request, agent):
        return 200, {"items": [{"path": path, "sizeBytes": len(data)} for path, data in self.files.items()]}

    def _download(self, request, agent):
        return 200, {"url": f"http://{self.host}/presigned?path={quote(request.query['path'][0])}"}

    def _presigned(self, request):
        return 200, self.files[request.query["path"][0]]


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_GET(self):
        service, url = self.server.service, urlsplit(self.path)
        matches = ((route, re.fullmatch(pattern, f"{self.command} {url.path}")) for route, pattern in ROUTES.items())
        route, found = next(pair for pair in matches if pair[1])
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"] or 0)) or "null")
        request = Request(route, self.headers, parse_qs(url.query), body)
        service.requests.append(request)
        fault = service.faults[route].pop(0) if service.faults.get(route) else None
        if fault == UNHEARD:
            return
        answer = fault if isinstance(fault, tuple) else service.answer(request, found.groups())
        with suppress(ConnectionError):
            if isinstance(answer[1], Run):
                self._stream(answer[1], dropped=fault == DROPPED)
            elif fault != UNANSWERED:
                self._send(*answer)

    do_POST = do_GET

    def _send(self, status, body, headers=None):
        data = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in {"Content-Length": len(data), **(headers or {})}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(data)

    def _stream(self, run, dropped):
        self.send_response(200)
        self.send_header("Content-Type", "text/event-stream")
        self.end_headers()
        self._event("status", {"runId": run.id, "status": "RUNNING"})
        if not self.headers["Last-Event-ID"]:
            call = {"callId": "c1", "name": "read_file", "args": {"path": "README.md"}}
            self._event("assistant", {"text": "Looking "}, "e1")
            self._event("assistant", {"text": "around."}, "e2")
            self._event("tool_call", {**call, "status": "running"}, "e3")
            self._event("tool_call", {**call, "status": "completed"}, "e4")
            self._event("something_new", {})
        if not dropped:
            run.ended.wait()
            self._event("result", {"runId": run.id, "status": run.status, "text": "not the verdict"}, "e5")
            self._event("done", {}, "e5")

    def _event(self, kind, data, name=None):
        lines = [f"event: {kind}", *([f"id: {name}"] if name else []), f"data: {json.dumps(data)}"]
        self.wfile.write("\n".join([*lines, "", ""]).encode())
