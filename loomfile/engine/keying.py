"""What goes into the key of a stage's work."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cache
from typing import Any

from loomfile.cache import keys, version_1
from loomfile.cache.job_cache import JobSpec
from loomfile.cache.scripts import is_plain, may_find_files, words_in
from loomfile.cache.timings import without_timings
from loomfile.engine import placing
from loomfile.engine.names import Lazy, with_texts_changed
from loomfile.engine.run import Run
from loomfile.engine.stage_run import StageRun
from loomfile.model.errors import TemplateError
from loomfile.model.job import JobKind
from loomfile.model.names import path_of
from loomfile.model.result import StageResult
from loomfile.model.secrets import MASK, secrets_in, without_secrets
from loomfile.model.text import Text
from loomfile.spec.settings import Settings, settings
from loomfile.state.blobs import READ_LIMIT

GIT_WORDS = re.compile(r"\b(?:(?i:git|(?:un)?commit(?:s|ted|ting)?|branch(?:es)?|rebas(?:e|ed|ing))|HEAD)\b")


def want(visit: StageRun, kind: JobKind, parts: Mapping[str, object], scripts: Sequence[str] = ()) -> JobSpec:
    """Returns what a work must match: `parts`, and all that any process of this stage depends on."""
    run, own, is_script = visit.run, visit.settings, kind != "agent"
    scripts = [*scripts, *(script.code for service in own.services.values() for script in service if script)]
    words = words_in(scripts)
    snapshot = run.workspace.current(visit.inputs.snapshot, with_head="git" in words)
    reads = None if kind == "verify" else own.reads
    cached = visit.scope.cache if own.cache is None else own.cache
    inherited = keys.named_variables(words - visit.env.keys(), run.env)
    if visit.demands:
        inherited = placing.less_those_left_behind(run, visit.node.path, inherited)
    # An agent's reply outlasts a change to `env_file` or `setup`; its checks do not.
    variables = {"env": visit.env, "inherited": inherited, "env_file": run.env_files if is_script else {}}
    exact = {
        **parts,
        **variables,
        "cwd": visit.cwd,
        "services": {name: [script and script.identity for script in both] for name, both in own.services.items()},
        "artifacts": own.artifacts,
        "head": "git" in words and [snapshot.head, snapshot.staged],
        "after": visit.always
        and not cached
        and [run.journal.state.failure_count, [result.job_ids for result in visit.inputs.waited]],
        "reads": run.in_place and reads is not None and [reads],
        "named files": run.workspace.own_files_named(snapshot, [*scripts, *(reads or ())]),
        **{keys.NEED + path_of(need.stage): need.id for need in visit.inputs.needs},
        "setup": is_script and [script.identity for script in run.provisions.setup],
        "ignored files": (is_script or reads) and run.workspace.ignored_digest(reads),
    }
    counted = exact | {part: without_secrets(values, run.secret_names) for part, values in variables.items()}
    counted["vars"] = _vars_passed_as_secrets(visit)
    counted["linked files"] = run.workspace.outside_links_digest(run.base if reads is None else snapshot, reads)
    counted["submodules"] = is_script and run.workspace.submodule_edits_digest(snapshot, reads)
    if kind != "shell":
        counted |= {keys.NEED + path_of(need.stage): untimed_id(run, need) for need in visit.inputs.needs}
    if kind == "agent":
        counted |= _untimed_prompt(visit)
    plain = all(map(is_plain, scripts))
    finds_files = is_script and (not plain or any(map(may_find_files, scripts)))
    counted["prompt files"] = run.workspace.prompt_files_in(snapshot, reads, all_that_match=finds_files)
    run.mask_secrets(visit.env)
    key = make_key(visit, counted)
    if is_script:
        key |= _surroundings(visit, words, parts, plain=plain)
    return JobSpec(
        kind,
        visit.name,
        visit.instance_id,
        key,
        snapshot,
        reads,
        visit.mode,
        visit.tolerated,
        _why_uncached(visit, kind, cached),
        writes=None if kind == "verify" else own.writes,
        minds_head=cache(lambda: kind == "agent" and _speaks_of_git(visit)),
        version_1_key=lambda: version_1_key(run, exact),
    )


def make_key(visit: StageRun, parts: Mapping[str, object]) -> dict[str, str]:
    """Digests each part, and notes those from which a secret could be guessed, to keep them out of the lock file."""
    run = visit.run
    texts = keys.part_texts(parts, run.stand_ins)
    if MASK.fingerprints:
        run.private_parts[visit.name].update(part for part, text in texts.items() if MASK(text) != text)
    return keys.digest_texts(texts)


def version_1_key(run: Run, parts: Mapping[str, object]) -> keys.Key:
    return version_1.key_of(parts, run.env, run.secret_names, str(run.project.folder))


def _vars_passed_as_secrets(visit: StageRun) -> list[str]:
    """The stage's variables that are named like secrets and hold a var. A var says what the work is, so it counts."""
    secrets = secrets_in(visit.env)
    given = {value for value in visit.names["vars"].values() if isinstance(value, str)} if secrets else set()
    inherited = secrets_in(visit.run.env, visit.run.secret_names) if given else {}
    return sorted(value for value in secrets if value in given and value not in inherited)


def _why_uncached(visit: StageRun, kind: JobKind, cached: bool | None) -> str:
    if visit.always and not cached:
        return "it always runs"
    if cached is False:
        return "cache is off"
    if kind == "shell" and not cached and not visit.inputs.waited and visit.settings.reads is None:
        return "it has neither needs nor reads, so it runs in every new run"
    return ""


def _surroundings(visit: StageRun, words: set[str], parts: Mapping[str, object], *, plain: bool) -> dict[str, str]:
    """The parts of a script's key that count only in a new run."""
    run, environment = visit.run, visit.run.environment
    secrets = environment.secrets
    if plain and secrets:  # any other script may read every secret
        text = json.dumps(parts)
        secrets = {name: value for name, value in secrets.items() if name in words or json.dumps(value)[1:-1] in text}
    public = without_secrets(visit.env, run.secret_names)
    secrets = secrets | {name: value for name, value in visit.env.items() if public[name] != value}
    found = {
        "environment": environment.digest,
        "secrets": environment.fingerprint(secrets) if secrets else "",
        "refs": run.workspace.repo.refs_digest() if "git" in words else "",
    }
    return {part: digest for part, digest in found.items() if digest}


def untimed_id(run: Run, result: StageResult) -> str:
    """Returns the envelope's id as it would be without the times that scripts printed."""
    if result.cli:
        return result.id

    def untimed(text: Text) -> Text:
        if not isinstance(text, str) and text["size"] > READ_LIMIT:
            return text
        whole = run.project.blobs.read(text)
        return shorter if (shorter := without_timings(whole)) != whole else text

    if result.id not in run.untimed_ids:
        text = result.text if result.by else untimed(result.text)
        run.untimed_ids[result.id] = replace(result, text=text, handoff=untimed(result.handoff)).id
    return run.untimed_ids[result.id]


def _untimed_prompt(visit: StageRun) -> dict[str, Any]:
    """The prompt without the times that it quotes from other stages. Those in its own words still count."""
    own = visit.settings
    written = f"{own.prompt}\n{own.system or ''}"
    if without_timings(written) == written and str(visit.run.project.blobs.folder) not in written:
        return {}
    untimed = _rendered_with(visit, without_timings, ("text", "stderr", "handoff"))
    return {"prompt": untimed.prompt, "system": untimed.system}


def _speaks_of_git(visit: StageRun) -> bool:
    """Whether its own prompt does, vars and item included. What it quotes from other stages does not count."""
    if not GIT_WORDS.search(f"{visit.settings.prompt}\n{visit.settings.system or ''}"):
        return False
    own = _rendered_with(visit, lambda text: GIT_WORDS.sub("x", text), None)
    return bool(GIT_WORDS.search(f"{own.prompt}\n{own.system or ''}"))


def _rendered_with(visit: StageRun, change: Callable[[str], str], fields: Sequence[str] | None) -> Settings:
    """Renders the stage again, with `change` applied to these fields of other stages' results, or to all."""
    if visit.is_resolver:  # it has no template
        return visit.settings
    context = visit.context
    names = [name for name in ("stages", "previous", *(() if fields else ("diff",))) if name in context]

    def changed(name: str) -> Callable[[], Any]:
        return lambda: with_texts_changed(context[name], change, fields)

    try:
        return settings(visit.node, Lazy({name: changed(name) for name in names}, context))
    except TemplateError:  # it parses the text that was changed
        return visit.settings
