"""What stages tell each other: default handoffs, the part of a prompt that carries them, and LOOM_INPUTS."""

import json
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from loomfile.engine.context import StageRun
from loomfile.model.digest import digest
from loomfile.model.errors import TemplateError
from loomfile.model.result import StageResult
from loomfile.model.status import Status
from loomfile.model.text import Text
from loomfile.state.blobs import Blobs
from loomfile.state.envelope import envelope
from loomfile.state.events import (
    result_event,
)

AUTOMATIC_LIMIT = 64 * 1024
INTRODUCTION = "Earlier stages handed on the following."


def short_name(result: StageResult) -> str:
    """Returns its name without its groups, whose indexes change when an item is added before theirs."""
    return result.stage.rpartition(".")[2]


def default_handoff(blobs: Blobs, result: StageResult) -> Text:
    if result.parts.relays is not None:
        return gather(blobs, result.parts.relays)
    pieces: list[Text] = [result.text]
    if result.outputs and not is_json_of(blobs, result):
        pieces.append(f"```json\n{json.dumps(result.outputs, indent=2, ensure_ascii=False)}\n```")
    if not result.ok:
        pieces.append(
            f"This stage {'failed' if result.status is Status.FAILED else 'was ' + result.status}: {result.error}"
        )
        if result.stderr and result.provenance.cli is None:
            pieces.append(f"The end of its stderr:\n{blobs.tail(result.stderr, 50)}")
    return _joined(blobs, pieces)


def is_json_of(blobs: Blobs, result: StageResult) -> bool:
    """Whether its text says no more than its outputs do."""
    try:
        return bool(_without_nulls(json.loads(blobs.read(result.text))) == _without_nulls(result.outputs))
    except (ValueError, RecursionError, TemplateError):
        return False


def _without_nulls(value: object) -> object:
    """Returns the value without the nulls that outputs hold for optional fields."""
    if isinstance(value, dict):
        return {name: _without_nulls(inner) for name, inner in value.items() if inner is not None}
    return [_without_nulls(inner) for inner in value] if isinstance(value, list) else value


def less_the_list(blobs: Blobs, need: StageResult, items: Sequence[object]) -> StageResult:
    """Returns the need less the list that the items came from, or a longer list would outdate every item."""
    if not need.ok or need.parts.relays is not None or need.handoff != default_handoff(blobs, need):
        return need
    listed = set(map(digest, items))

    def without(value: object) -> object:
        if isinstance(value, dict):
            return {name: rest for name, inner in value.items() if (rest := without(inner)) is not None}
        return None if isinstance(value, list) and listed <= set(map(digest, value)) else value

    text, said = need.text, blobs.read(need.text, f"{need.stage}'s text")
    with suppress(ValueError, RecursionError):
        if (rest := without(data := json.loads(said))) != data:
            text = "" if need.outputs or not rest else blobs.put(json.dumps(rest, ensure_ascii=False))
    if said.replace(",", " ").split() == " ".join(map(str, items)).replace(",", " ").split():
        text = ""
    shorter = replace(need, text=text, outputs=without(need.outputs) or {})
    return replace(shorter, handoff=default_handoff(blobs, shorter))


def gather(blobs: Blobs, results: Iterable[StageResult], part: str = "handoff") -> Text:
    """Returns several stages' handoffs as one, under a heading each."""
    told = [result for result in results if getattr(result, part)]
    if len(told) == 1:
        return _joined(blobs, [getattr(told[0], part)])
    return _joined(blobs, [piece for one in told for piece in (f"## {short_name(one)}", getattr(one, part))])


def _joined(blobs: Blobs, pieces: Sequence[Text]) -> Text:
    present = [piece for piece in pieces if piece]
    if len(present) == 1:
        return present[0]
    return blobs.join([text for piece in present for text in ("\n\n", piece)][1:])


def _sources(results: Iterable[StageResult], quoted: Collection[str], prompt: str) -> Iterator[StageResult]:
    for result in results:
        if short_name(result) not in quoted:
            yield from [result] if result.parts.relays is None else _sources(result.parts.relays, quoted, prompt)
        elif result.provenance.by and result.parts.relays:
            # An approval's text is only the person's message; what it hands on is still due.
            relayed = _sources(result.parts.relays[:-1], quoted, prompt)
            yield from (one for one in relayed if not (isinstance(one.handoff, str) and one.handoff in prompt))


def for_prompt(stage: StageRun) -> list[str]:
    """Returns the sections that follow the stage's prompt: the handoffs of its needs that it does not quote itself."""
    sources = _sources(stage.inputs.needs, stage.node.quotes, stage.settings.prompt)
    sections = []
    for result in {one.stage: one for one in sources if one.handoff}.values():
        if not isinstance(result.handoff, str) and result.handoff["size"] > AUTOMATIC_LIMIT:
            stage.say_once(f"{result.stage}'s handoff is over 64 KB: it gets head, tail and the path of the whole")
        body = stage.blobs.cut(result.handoff, AUTOMATIC_LIMIT)
        sections.append(_section(short_name(result), result.status, body))
    return [INTRODUCTION, *sections] if sections else []


def _section(stage: str, status: Status, body: str) -> str:
    tag = f"handoff-{digest(body)[:8]}" if "</handoff" in body else "handoff"  # no text can close its own tag
    return f'<{tag} from="{stage}" status="{status}">\n{body}\n</{tag}>'


def inputs_folder(stage: StageRun) -> Path:
    """Returns the folder for $LOOM_INPUTS. Stages with the same needs share one."""
    needs, folders = stage.inputs.needs, stage.invocation.memos.input_folders
    name = digest([(need.stage, need.id, need.provenance.job_ids) for need in needs])
    if name not in folders:
        folder = stage.config.project.runs / stage.invocation.journal.state.id / "inputs" / name
        folder.mkdir(parents=True, exist_ok=True)
        for need in needs:
            for result in (need, *(need.parts.each or ())):
                # A process that was taken over may be reading the one that is there.
                draft = folder / ".draft"
                with draft.open("wb") as file:
                    file.writelines(envelope(result_event(result), stage.blobs, stage.workspace.repo.prefix))
                draft.replace(folder / f"{short_name(result)}.md")
        folders[name] = folder
    return folders[name]
