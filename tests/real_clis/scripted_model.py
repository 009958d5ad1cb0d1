"""A scripted stand-in for a model API, for driving real coding-agent CLIs offline.

Usage:  scripted_model.py PORT_FILE
It listens on a free port of 127.0.0.1, which it writes to PORT_FILE, and accepts any API
key and any model name. It speaks Anthropic Messages, OpenAI Responses, OpenAI Chat and Gemini;
another protocol takes a reader, a writer and a row in PROTOCOLS.

The reply comes from markers in the latest user prompt that has any since the model
last finished a turn. Tool markers run in order, one per model request; then the text
is sent. With no marker the reply is "OK", and the prompt that is logged is all the user
text of the turn, including what the CLI added.
  [[say:TEXT]]             the final text (if there are several, the last one)
  [[read:PATH]]            call the CLI's file-reading tool (its shell, if it has none)
  [[write:PATH:CONTENT]]   call the CLI's file-writing tool (its shell, if it has none)
  [[shell:COMMAND]]        call the CLI's shell tool
  [[tool:NAME:JSON]]       call the tool NAME with these arguments, offered or not
  [[json:JSON]]            structured answer: through the CLI's structured-output tool
                           if it offers one, else as the final text
  [[status:CODE]]          fail every request with this HTTP status
  [[status:CODE:N]]        fail only the first N requests that carry these same markers
  [[window:SECONDS]]       a subscription's window is used up, and resets that long after the first
                           request that meets it. Tool markers before this one still run. Claude
                           knows this answer only with CLAUDE_CODE_OAUTH_TOKEN and no API key
  [[sleep:SECONDS]]        wait before each answer
A marker ends at the first "]]" that is not followed by another "]". In TEXT and
CONTENT, the two characters \\n stand for a newline. A tool in a namespace, as Codex offers
those of MCP servers, is NAMESPACE.NAME. If the CLI offers no tool for a marker, the usual one
is called all the same, so that its refusal can be seen. Requests with no "tools" list get text
only: titles and summaries, but also Codex with a model that calls tools through code.
Every answer reports 100 input and 20 output tokens.

Environment:
  SCRIPTED_MODEL_LOG    file that gets one JSON line per model request: time, protocol,
                        model, prompt, messages (a count), tools (names), tool_results,
                        settings (effort, schema and so on), told (each "watchword-xyz"
                        anywhere in the request) and reply
  SCRIPTED_MODEL_DUMP   directory that gets each whole request body as a numbered file
"""

import contextlib
import itertools
import json
import math
import os
import re
import shlex
import sys
import threading
import time
from collections import Counter
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

MARKER = re.compile(r"\[\[(say|read|write|shell|tool|json|status|window|sleep):(.*?)\]\](?!\])", re.S)
WATCHWORD = re.compile(r"watchword-[a-z]+")
# Qwen's words; it takes only absolute paths.
WORKING_DIRECTORY = re.compile(r"working in the (?:directory: |following directories:\s+- )(/.+)")
TOKENS_IN, TOKENS_OUT = 100, 20
WRITE_TOOLS = ("Write", "write_file", "write", "create")
READ_TOOLS = ("Read", "read_file", "read", "view")
SHELL_TOOLS = ("Bash", "bash", "run_shell_command", "exec_command")
JSON_TOOLS = ("StructuredOutput", "structured_output")
SETTINGS = ("reasoning", "reasoning_effort", "thinking", "output_config", "text", "response_format", "generationConfig")
# status: (Anthropic type, OpenAI code, Gemini status)
ERRORS = {
    400: ("invalid_request_error", "invalid_request", "INVALID_ARGUMENT"),
    401: ("authentication_error", "invalid_api_key", "UNAUTHENTICATED"),
    403: ("permission_error", "permission_denied", "PERMISSION_DENIED"),
    404: ("not_found_error", "model_not_found", "NOT_FOUND"),
    429: ("rate_limit_error", "rate_limit_exceeded", "RESOURCE_EXHAUSTED"),
    500: ("api_error", "server_error", "INTERNAL"),
    529: ("overloaded_error", "server_error", "UNAVAILABLE"),
}

serial = itertools.count(1)
failures: Counter[tuple] = Counter()
windows: dict[tuple, int] = {}  # by the markers that asked for one: when it resets
lock = threading.Lock()


# ---- Reading a request -------------------------------------------------------------


@dataclass
class Request:
    """A model request with the protocol's differences taken out."""

    protocol: str
    model: str
    stream: bool
    # (kind, text), where kind is a role, or "call" or "result" for tool use
    history: list[tuple[str, str]] = field(default_factory=list)
    tools: dict[str, dict] = field(default_factory=dict)  # name: JSON schema

    def turn(self) -> tuple[str, list[str]]:
        """The current prompt, and the tool results that have come back since."""
        history = [e for e in self.history if e[0] not in ("system", "developer")]
        pairs = enumerate(itertools.pairwise(kind for kind, _ in history), 1)
        history = history[max((i for i, pair in pairs if pair == ("assistant", "user")), default=0) :]
        # CLIs surround the prompt with user messages of their own; markers tell it apart.
        marked = [i for i, (kind, text) in enumerate(history) if kind == "user" and MARKER.search(text)]
        if marked:
            history = history[marked[-1] :]
        texts = [text for kind, text in history if kind == "user"]
        results = [text for kind, text in history if kind == "result"]
        return texts[0] if marked else "\n".join(texts), results


def text_of(content) -> str:
    if isinstance(content, list):
        return "\n".join(p["text"] for p in content if isinstance(p, dict) and "text" in p)
    return content if isinstance(content, str) else json.dumps(content or "")


def read_anthropic(body: dict, req: Request) -> None:
    req.tools = {t["name"]: t.get("input_schema", {}) for t in body.get("tools") or []}
    for message in body.get("messages", []):
        content = message["content"]
        for part in [{"type": "text", "text": content}] if isinstance(content, str) else content:
            if part["type"] == "text":
                req.history.append((message["role"], part["text"]))
            elif part["type"] == "tool_use":
                req.history.append(("call", part["name"]))
            elif part["type"] == "tool_result":
                req.history.append(("result", text_of(part.get("content"))))


def read_responses(body: dict, req: Request) -> None:
    req.tools = {t["name"]: t.get("parameters", {}) for t in body.get("tools") or [] if "name" in t}
    items = body.get("input", [])
    for item in [{"role": "user", "content": items}] if isinstance(items, str) else items:
        kind = item.get("type", "message")
        if kind == "message":
            req.history.append((item["role"], text_of(item["content"])))
        elif kind.endswith("_call_output"):
            req.history.append(("result", text_of(item.get("output"))))
        elif kind.endswith("_call"):
            req.history.append(("call", item.get("name", "")))


def read_chat(body: dict, req: Request) -> None:
    functions = [t["function"] for t in body.get("tools") or [] if "function" in t]
    req.tools = {f["name"]: f.get("parameters", {}) for f in functions}
    for message in body.get("messages", []):
        role = "call" if message.get("tool_calls") else message["role"]
        req.history.append(("result" if role == "tool" else role, text_of(message.get("content"))))


def read_gemini(body: dict, req: Request) -> None:
    for group in body.get("tools") or []:
        for f in group.get("functionDeclarations", []):
            req.tools[f["name"]] = f.get("parametersJsonSchema") or f.get("parameters", {})
    for message in body.get("contents", []):
        for part in message.get("parts", []):
            if "text" in part:
                role = "assistant" if message.get("role") == "model" else "user"
                req.history.append((role, part["text"]))
            elif "functionCall" in part:
                req.history.append(("call", part["functionCall"]["name"]))
            elif "functionResponse" in part:
                req.history.append(("result", text_of(part["functionResponse"].get("response"))))


# ---- Choosing the reply ------------------------------------------------------------


@dataclass
class Reply:
    text: str = ""
    tool: str = ""
    args: dict = field(default_factory=dict)
    status: int = 200
    delay: float = 0.0
    resets_at: int | None = None


def offered(req: Request, names: tuple[str, ...]) -> str | None:
    return next((name for name in names if name in req.tools), None)


def arguments(schema: dict, wanted: dict[tuple[str, ...], str]) -> dict:
    """Put each value under whichever of its possible names the tool's schema uses."""
    known = schema.get("properties", {})
    args = {next((n for n in names if n in known), names[0]): v for names, v in wanted.items()}
    blanks = {"boolean": False, "number": 30, "integer": 30, "array": [], "object": {}}
    for name in schema.get("required", []):
        args.setdefault(name, blanks.get(str(known.get(name, {}).get("type")), "scripted"))
    return args


def shell_call(req: Request, command: str) -> Reply:
    name = offered(req, SHELL_TOOLS) or usual_tool(req, shell=True)
    return Reply(tool=name, args=arguments(req.tools.get(name, {}), {("command", "cmd"): command}))


def write_call(req: Request, path: str, content: str) -> Reply:
    name = offered(req, WRITE_TOOLS)
    if not name and req.protocol == "responses" and offered(req, SHELL_TOOLS):
        return shell_call(req, f"printf %s {shlex.quote(content)} > {shlex.quote(path)}")
    name = name or usual_tool(req, shell=False)
    if found := WORKING_DIRECTORY.search("\n".join(text for _, text in req.history)):
        path = os.path.normpath(os.path.join(found[1], path))
    # A withheld tool names its path as the reading tool does.
    schema = req.tools.get(name) or {"properties": req.tools.get(offered(req, READ_TOOLS), {}).get("properties", {})}
    wanted = {("file_path", "filePath", "path"): path, ("content", "file_text"): content}
    return Reply(tool=name, args=arguments(schema, wanted))


def usual_tool(req: Request, shell: bool) -> str:
    """Guess the name of a withheld tool from the style of the reading tool's name."""
    if "read_file" in req.tools:
        return "run_shell_command" if shell else "write_file"
    if "Read" in req.tools:
        return "Bash" if shell else "Write"
    return "bash" if shell else "create" if "view" in req.tools else "write"


def read_call(req: Request, path: str) -> Reply:
    if not (name := offered(req, READ_TOOLS)):
        return shell_call(req, f"cat {shlex.quote(path)}")
    return Reply(tool=name, args=arguments(req.tools[name], {("file_path", "filePath", "path"): path}))


def choose(req: Request, prompt: str, results: list[str]) -> Reply:
    text, status, delay, calls = "OK", 200, 0.0, []
    resets_at = None
    script = tuple(MARKER.findall(prompt))
    for kind, value in script:
        head, _, rest = value.partition(":")
        if kind == "say":
            text = value.replace("\\n", "\n")
        elif kind == "read":
            calls.append(read_call(req, value))
        elif kind == "write":
            calls.append(write_call(req, head, rest.replace("\\n", "\n")))
        elif kind == "shell":
            calls.append(shell_call(req, value))
        elif kind == "tool":
            calls.append(Reply(tool=head, args=json.loads(rest or "{}")))
        elif kind == "json":
            text = value
            if name := offered(req, JSON_TOOLS):
                calls.append(Reply(tool=name, args=json.loads(value)))
        elif kind == "sleep":
            delay = float(value)
        elif kind == "window" and len(results) >= len(calls):
            with lock:
                resets_at = windows.setdefault(script, math.ceil(time.time() + float(value)))
        elif kind == "status":
            with lock:
                failures[script] += 1
                if not rest or failures[script] <= int(rest):
                    status = int(head)
    reply = calls[len(results)] if req.tools and len(results) < len(calls) else Reply(text=text)
    reply.status, reply.delay = status, delay
    if resets_at and time.time() < resets_at:
        reply.status, reply.resets_at = 429, resets_at
    return reply


# ---- Writing the reply: each returns (whole body, the same as stream events) -------


def write_anthropic(req: Request, reply: Reply, n: int) -> tuple[dict, list]:
    if reply.tool:
        block = {"type": "tool_use", "id": f"toolu_{n}", "name": reply.tool, "input": reply.args}
        empty = {**block, "input": {}}
        delta = {"type": "input_json_delta", "partial_json": json.dumps(reply.args)}
    else:
        block, empty = {"type": "text", "text": reply.text}, {"type": "text", "text": ""}
        delta = {"type": "text_delta", "text": reply.text}
    stop = {"stop_reason": "tool_use" if reply.tool else "end_turn", "stop_sequence": None}
    usage = {"input_tokens": TOKENS_IN, "output_tokens": TOKENS_OUT}
    whole = {
        "id": f"msg_{n}",
        "type": "message",
        "role": "assistant",
        "model": req.model,
        "content": [block],
        "usage": usage,
        **stop,
    }
    opening = {**whole, "content": [], "stop_reason": None, "usage": {**usage, "output_tokens": 1}}
    return whole, [
        {"type": "message_start", "message": opening},
        {"type": "content_block_start", "index": 0, "content_block": empty},
        {"type": "content_block_delta", "index": 0, "delta": delta},
        {"type": "content_block_stop", "index": 0},
        {"type": "message_delta", "delta": stop, "usage": usage},
        {"type": "message_stop"},
    ]


def write_responses(req: Request, reply: Reply, n: int) -> tuple[dict, list]:
    at = {"item_id": f"item_{n}", "output_index": 0}
    if reply.tool:
        args = json.dumps(reply.args)
        namespace, _, name = reply.tool.rpartition(".")
        item = {"type": "function_call", "call_id": f"call_{n}", "name": name, "arguments": args}
        if namespace:
            item["namespace"] = namespace
        empty = {"arguments": ""}
        middle = [
            {"type": "response.function_call_arguments.delta", "delta": args, **at},
            {"type": "response.function_call_arguments.done", "arguments": args, **at},
        ]
    else:
        part = {"type": "output_text", "text": reply.text, "annotations": []}
        item, empty = {"type": "message", "role": "assistant", "content": [part]}, {"content": []}
        at["content_index"] = 0
        middle = [
            {"type": "response.content_part.added", "part": {**part, "text": ""}, **at},
            {"type": "response.output_text.delta", "delta": reply.text, **at},
            {"type": "response.output_text.done", "text": reply.text, **at},
        ]
    item |= {"id": at["item_id"], "status": "completed"}
    usage = {
        "input_tokens": TOKENS_IN,
        "output_tokens": TOKENS_OUT,
        "total_tokens": TOKENS_IN + TOKENS_OUT,
        "input_tokens_details": {"cached_tokens": 0},
        "output_tokens_details": {"reasoning_tokens": 0},
    }
    whole = {
        "id": f"resp_{n}",
        "object": "response",
        "created_at": int(time.time()),
        "model": req.model,
        "status": "completed",
        "output": [item],
        "usage": usage,
    }
    events = [
        {"type": "response.created", "response": {**whole, "status": "in_progress", "output": []}},
        {"type": "response.output_item.added", "output_index": 0, "item": item | empty},
        *middle,
        {"type": "response.output_item.done", "output_index": 0, "item": item},
        {"type": "response.completed", "response": whole},
    ]
    return whole, [{**event, "sequence_number": i} for i, event in enumerate(events)]


def write_chat(req: Request, reply: Reply, n: int) -> tuple[dict, list]:
    message: dict = {"role": "assistant", "content": None if reply.tool else reply.text}
    if reply.tool:
        function = {"name": reply.tool, "arguments": json.dumps(reply.args)}
        message["tool_calls"] = [{"index": 0, "id": f"call_{n}", "type": "function", "function": function}]
    finish = "tool_calls" if reply.tool else "stop"
    usage = {"prompt_tokens": TOKENS_IN, "completion_tokens": TOKENS_OUT, "total_tokens": TOKENS_IN + TOKENS_OUT}
    base = {"id": f"chatcmpl-{n}", "created": int(time.time()), "model": req.model}
    chunk = {**base, "object": "chat.completion.chunk"}
    whole = {
        **base,
        "object": "chat.completion",
        "usage": usage,
        "choices": [{"index": 0, "message": message, "finish_reason": finish}],
    }
    return whole, [
        {**chunk, "choices": [{"index": 0, "delta": message, "finish_reason": None}]},
        {**chunk, "choices": [{"index": 0, "delta": {}, "finish_reason": finish}], "usage": usage},
        "[DONE]",
    ]


def write_gemini(req: Request, reply: Reply, n: int) -> tuple[dict, list]:
    part = {"functionCall": {"name": reply.tool, "args": reply.args}} if reply.tool else {"text": reply.text}
    whole = {
        "candidates": [{"index": 0, "content": {"role": "model", "parts": [part]}, "finishReason": "STOP"}],
        "usageMetadata": {
            "promptTokenCount": TOKENS_IN,
            "candidatesTokenCount": TOKENS_OUT,
            "totalTokenCount": TOKENS_IN + TOKENS_OUT,
        },
        "modelVersion": req.model,
        "responseId": f"resp_{n}",
    }
    return whole, [whole]


def error_body(protocol: str, status: int) -> dict:
    anthropic, openai, gemini = ERRORS.get(status, ERRORS[500])
    message = f"scripted error {status}" + (": rate limit reached" if status == 429 else "")
    if protocol == "anthropic":
        return {"type": "error", "error": {"type": anthropic, "message": message}}
    if protocol == "gemini":
        return {"error": {"code": status, "message": message, "status": gemini}}
    return {"error": {"message": message, "type": openai, "code": openai, "param": None}}


def used_up_window(protocol: str, resets_at: int) -> tuple[dict, dict]:
    """The body and headers with which a vendor refuses a subscriber until that time."""
    body, left = error_body(protocol, 429), math.ceil(resets_at - time.time())
    if protocol == "anthropic":
        limit = {"status": "rejected", "reset": str(resets_at), "representative-claim": "five_hour"}
        return body, {f"anthropic-ratelimit-unified-{name}": value for name, value in limit.items()}
    if protocol == "responses":
        return {"error": {"type": "usage_limit_reached", "plan_type": "plus", "resets_at": resets_at}}, {}
    if protocol == "gemini":
        rpc, wait = "type.googleapis.com/google.rpc", f"{left // 3600}h{left // 60 % 60}m{left % 60}s"
        body["error"]["message"] = (
            f"You have exhausted your capacity on this model. Your quota will reset after {wait}."
        )
        body["error"]["details"] = [
            {"@type": f"{rpc}.ErrorInfo", "reason": "QUOTA_EXHAUSTED", "domain": "cloudcode-pa.googleapis.com"},
            {"@type": f"{rpc}.RetryInfo", "retryDelay": f"{left}s"},
        ]
        return body, {}
    return body, {"Retry-After": str(left)}


# ---- HTTP --------------------------------------------------------------------------

PROTOCOLS = {  # end of the path: (name, reader, writer)
    "/messages": ("anthropic", read_anthropic, write_anthropic),
    "/responses": ("responses", read_responses, write_responses),
    "/chat/completions": ("chat", read_chat, write_chat),
    ":generateContent": ("gemini", read_gemini, write_gemini),
    ":streamGenerateContent": ("gemini", read_gemini, write_gemini),
}


def record(n: int, body: dict, req: Request, prompt: str, results: list[str], reply: Reply) -> None:
    if folder := os.environ.get("SCRIPTED_MODEL_DUMP"):
        Path(folder).mkdir(parents=True, exist_ok=True)
        Path(folder, f"{n:04}.json").write_text(json.dumps(body, indent=1))
    if log := os.environ.get("SCRIPTED_MODEL_LOG"):
        line = {
            "time": time.time(),
            "protocol": req.protocol,
            "model": req.model,
            "prompt": prompt,
            "messages": len(req.history),
            "tools": list(req.tools),
            "tool_results": results,
            "settings": {key: body[key] for key in SETTINGS if key in body},
            "told": sorted(set(WATCHWORD.findall(json.dumps(body)))),
            "reply": vars(reply),
        }
        with lock, open(log, "a") as file:
            file.write(json.dumps(line) + "\n")


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def log_message(self, *args) -> None:
        pass

    def handle(self) -> None:
        with contextlib.suppress(ConnectionError):  # the CLI was stopped in mid-request
            super().handle()

    def send(
        self, status: int, body: dict | str, content_type: str = "application/json", headers: dict | None = None
    ) -> None:
        data = (body if isinstance(body, str) else json.dumps(body)).encode()
        self.send_response(status)
        self.send_header("Content-Type", content_type)
        self.send_header("Content-Length", str(len(data)))
        if headers is None and status == 429:
            headers = {"Retry-After": "1"}
        for name, value in (headers or {}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(data)

    def read_body(self) -> bytes:
        if self.headers.get("Transfer-Encoding", "").lower() != "chunked":
            return self.rfile.read(int(self.headers.get("Content-Length", 0)))
        data = b""
        while size := int(self.rfile.readline(), 16):
            data += self.rfile.read(size + 2)[:-2]
        self.rfile.readline()
        return data

    def do_GET(self) -> None:
        if self.path.split("?")[0].endswith("/models"):
            self.send(200, {"object": "list", "data": [{"id": "scripted", "object": "model"}], "models": []})
        else:
            self.send(404, error_body("responses", 404))

    do_HEAD = do_GET

    def do_POST(self) -> None:
        raw, path = self.read_body(), self.path.split("?")[0]
        if path.endswith(("/count_tokens", ":countTokens")):
            return self.send(200, {"input_tokens": TOKENS_IN, "totalTokens": TOKENS_IN})
        found = next((entry for end, entry in PROTOCOLS.items() if path.endswith(end)), None)
        if not found:
            return self.send(404, error_body("responses", 404))
        protocol, read, write = found
        try:
            body = json.loads(raw)
            model = body.get("model") or path.rsplit("/", 1)[-1].split(":")[0]
            req = Request(protocol, model, bool(body.get("stream")) or ":stream" in path)
            read(body, req)
            prompt, results = req.turn()
            reply = choose(req, prompt, results)
        except (ValueError, KeyError) as problem:
            error = error_body(protocol, 400)
            error["error"]["message"] = f"bad request or marker: {problem!r}"
            return self.send(400, error)
        n = next(serial)
        record(n, body, req, prompt, results, reply)
        time.sleep(reply.delay)
        if reply.resets_at:
            error, headers = used_up_window(protocol, reply.resets_at)
            return self.send(429, error, headers=headers)
        if reply.status != 200:
            return self.send(reply.status, error_body(protocol, reply.status))
        whole, events = write(req, reply, n)
        if not req.stream:
            return self.send(200, whole)
        return self.send(200, "".join(map(server_sent, events)), "text/event-stream")


def server_sent(event: dict | str) -> str:
    if isinstance(event, str):
        return f"data: {event}\n\n"
    name = f"event: {event['type']}\n" if "type" in event else ""
    return f"{name}data: {json.dumps(event)}\n\n"


def main() -> None:
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    Path(sys.argv[1]).write_text(f"{server.server_port}\n")
    with contextlib.suppress(KeyboardInterrupt):
        server.serve_forever()


if __name__ == "__main__":
    main()
