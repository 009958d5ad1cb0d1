"""Reads the files in which CLIs keep their conversations, for turns that a person took at a terminal."""

from collections.abc import Iterator
from pathlib import Path

from loomfile.agents.adapter import Disk, Transcript
from loomfile.agents.claude_stream import model_totals
from loomfile.agents.stream import Fields, parse
from loomfile.model.usage import Usage


def of_claude(disk: Disk, home: Path, session: str) -> Transcript | None:
    """Returns what Claude Code has kept of a conversation under its own folder, or None if it has nothing."""
    if not (paths := disk.find(home / "projects", f"*/{session}.jsonl")):
        return None
    texts: dict[str, list[str]] = {}  # by message, each of whose blocks is an entry
    totals = Usage()
    for entry in sorted(_entries(disk, paths), key=lambda entry: entry.text("timestamp")):
        message = entry["message"]
        is_aside = entry.raw.get("isSidechain") or message.text("model") == "<synthetic>"  # a subagent's, or an error
        if entry.text("type") == "cost-state":
            totals = max(totals, model_totals(entry, "totalCostUSD"), key=lambda usage: usage.tokens)
        elif entry.text("type") == "assistant" and not is_aside:
            said = (block.text("text") for block in message.each("content"))
            texts.setdefault(message.text("id"), []).extend(filter(str.strip, said))
    last = next(filter(None, reversed(texts.values())), [])
    return Transcript(len(texts), "\n\n".join(last), totals)


def of_codex(disk: Disk, home: Path, session: str) -> Transcript | None:
    """Returns what Codex has kept of a conversation under its own folder, or None if it has nothing."""
    if not (paths := disk.find(home / "sessions", f"**/rollout-*-{session}.jsonl")):
        return None
    count, text, totals = 0, "", Usage()
    for payload in (entry["payload"] for entry in _entries(disk, paths)):
        if (payload.text("type"), payload.text("role")) == ("message", "assistant"):
            count += 1
            text = "".join(part.text("text") for part in payload.each("content")).strip() or text
        elif payload.text("type") == "token_count" and (used := payload["info"]["total_token_usage"]).raw:
            totals = Usage(*map(used.count, ("input_tokens", "output_tokens", "cached_input_tokens")))
    return Transcript(count, text, totals)


def _entries(disk: Disk, paths: list[Path]) -> Iterator[Fields]:
    # Not `splitlines`, which also splits at characters that JSON leaves as they are.
    return (Fields(parse(line)) for path in paths for line in disk.read(path).split("\n"))
