"""What goes into the key of a stage's job."""

import json
import posixpath
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from loomfile.cache import keys, version_1
from loomfile.cache.file_rules import FileInputs
from loomfile.cache.job_cache import JobSpec
from loomfile.cache.mentions import named_in
from loomfile.cache.scripts import is_plain, may_find_files, words_in
from loomfile.cache.timings import without_timings
from loomfile.engine.context import StageRun
from loomfile.engine.scope import Lazy, with_texts_changed
from loomfile.engine.stages import forks
from loomfile.model.diffs import without_positions
from loomfile.model.errors import TemplateError
from loomfile.model.job import JobKind
from loomfile.model.names import path_of
from loomfile.model.result import StageResult
from loomfile.model.secrets import MASK, secrets_in, without_secrets
from loomfile.model.snapshot import Change
from loomfile.model.text import Text
from loomfile.spec.models import Keying
from loomfile.spec.settings import Settings, settings
from loomfile.state.blobs import READ_LIMIT

GIT_WORDS = re.compile(r"\b(?:(?i:git|(?:un)?commit(?:s|ted|ting)?|branch(?:es)?|rebas(?:e|ed|ing))|HEAD)\b")


def job_spec(stage: StageRun, kind: JobKind, parts: Mapping[str, object], scripts: Sequence[str] = ()) -> JobSpec:
    """Returns what a job must match: `parts`, and all that any process of this stage depends on."""
    config, workspace, settings, is_script = stage.config, stage.workspace, stage.settings, kind != "agent"
    scripts = [*scripts, *(script.code for service in settings.services.values() for script in service if script)]
    words = words_in(scripts)
    snapshot = workspace.current(stage.inputs.snapshot, with_head="git" in words)
    reads, writes = (None, None) if kind == "verify" else (settings.reads, settings.writes)
    cached = stage.scope.cache if settings.cache is None else settings.cache
    inherited = stage.backend.passed_on(stage.node.path, keys.named_variables(words - stage.env.keys(), config.env))
    # An agent's reply outlasts a change to `env_file` or `setup`; its checks do not.
    variables = {"env": stage.env, "inherited": inherited, "env_file": config.env_files if is_script else {}}
    exact = {
        **parts,
        **variables,
        "cwd": stage.cwd,
        **settings.key_parts(stage.node.kind, Keying.IN_EVERY_KEY),
        "head": "git" in words and [snapshot.head, snapshot.staged],
        "after": stage.always and not cached and _what_came_before(stage),
        **stage.cache.rules.key_parts(reads),
        "named files": workspace.own_files_named(snapshot, [*scripts, *(reads or ())]),
        **{keys.NEED + path_of(need.stage): need.id for need in stage.inputs.needs},
        "setup": is_script and [script.identity for script in config.workspace.setup],
        "ignored files": (is_script or reads) and workspace.ignored_digest(reads),
    }

    # Version 1 digested `exact`. Today secrets and timings are left out of it, and more files count.
    secret_names, plain = config.pipeline.secret_names, all(map(is_plain, scripts))
    counted = exact | {part: without_secrets(values, secret_names) for part, values in variables.items()}
    counted["vars"] = _vars_passed_as_secrets(stage)
    linked_from = stage.invocation.walk.base if reads is None else snapshot
    counted["linked files"] = workspace.outside_links_digest(linked_from, reads)
    counted["submodules"] = is_script and workspace.submodule_edits_digest(snapshot, reads)
    counted["withheld"] = is_script and sorted(stage.withheld & config.env.keys())
    counted["stages' refs"] = "git" in words and snapshot.refs and [snapshot.refs, snapshot.branch]
    if kind != "shell":
        counted |= {keys.NEED + path_of(need.stage): untimed_id(stage, need) for need in stage.inputs.needs}
    if kind == "agent":
        counted |= _untimed_prompt(stage)
        counted["continues"] = forks.key_part(stage)
    finds_files = is_script and (not plain or any(map(may_find_files, scripts)))
    counted["prompt files"] = workspace.prompt_files_in(snapshot, reads, all_that_match=finds_files)

    stage.invocation.mask(secrets_in(stage.env, secret_names))
    key = make_key(stage, counted)
    if is_script:
        key |= _surroundings(stage, words, parts, plain=plain)
    files = FileInputs(snapshot, reads, writes)
    if kind == "agent":
        files = files._replace(
            minds_head=partial(_speaks_of_git, stage),
            named_in_prompt=partial(_named_in_prompt, stage),
            told=partial(_told, stage, [counted.get("prompt"), counted.get("system")]),
        )
    return JobSpec(
        kind,
        stage.name,
        stage.instance_id,
        key,
        files,
        stage.mode,
        stage.tolerated,
        _why_uncached(stage, kind, cached),
        version_1_key=lambda: version_1_key(stage, exact),
    )


def declared_parts(stage: StageRun) -> dict[str, object]:
    """Returns the fields that `spec.models` declares to be in the key of the stage's own job."""
    return stage.settings.key_parts(stage.node.kind, Keying.IN_KEY)


def make_key(stage: StageRun, parts: Mapping[str, object]) -> dict[str, str]:
    """Digests each part, and notes those from which a secret could be guessed, to keep them out of the lock file."""
    texts = keys.part_texts(parts, stage.config.placeholders)
    if MASK.fingerprints:
        private = (part for part, text in texts.items() if MASK(text) != text)
        stage.invocation.memos.private_parts[stage.name].update(private)
    return keys.digest_texts(texts)


def version_1_key(stage: StageRun, parts: Mapping[str, object]) -> keys.Key:
    config = stage.config
    return version_1.key_of(parts, config.env, config.pipeline.secret_names, str(config.project.shown_folder))


def _what_came_before(stage: StageRun) -> list[object]:
    """Returns what makes an `always` stage run again: a new failure of the run, or new jobs before it."""
    return [stage.invocation.journal.state.failure_count, [result.provenance.job_ids for result in stage.inputs.waited]]


def _vars_passed_as_secrets(stage: StageRun) -> list[str]:
    """Returns the vars that it is given under the names of secrets. A var says what the work is, so it counts."""
    secrets = secrets_in(stage.env)
    given = {value for value in stage.names["vars"].values() if isinstance(value, str)} if secrets else set()
    inherited = secrets_in(stage.config.env, stage.config.pipeline.secret_names) if given else {}
    return sorted(value for value in secrets if value in given and value not in inherited)


def _why_uncached(stage: StageRun, kind: JobKind, cached: bool | None) -> str:
    if stage.always and not cached:
        return "it always runs"
    if cached is False:
        return "cache is off"
    if kind == "shell" and not cached and not stage.inputs.waited and stage.settings.reads is None:
        return "it has neither needs nor reads, so it runs in every new run"
    return ""


def _surroundings(stage: StageRun, words: set[str], parts: Mapping[str, object], *, plain: bool) -> dict[str, str]:
    """Returns the parts of a script's key that count only in a new run."""
    environment = stage.cache.environment
    secrets = environment.secrets
    if plain and secrets:  # any other script may read every secret
        text = json.dumps(parts)
        secrets = {name: value for name, value in secrets.items() if name in words or json.dumps(value)[1:-1] in text}
    public = without_secrets(stage.env, stage.config.pipeline.secret_names)
    secrets = secrets | {name: value for name, value in stage.env.items() if public[name] != value}
    found = {
        "environment": environment.digest,
        "secrets": environment.fingerprint(secrets) if secrets else "",
        "refs": stage.workspace.repo.refs_digest() if "git" in words else "",
    }
    return {part: digest for part, digest in found.items() if digest}


def untimed_id(stage: StageRun, result: StageResult) -> str:
    """Returns the envelope's id as it would be without the times that scripts printed."""
    if result.provenance.cli:
        return result.id

    def untimed(text: Text) -> Text:
        if not isinstance(text, str) and text["size"] > READ_LIMIT:
            return text
        whole = stage.blobs.read(text)
        return shorter if (shorter := without_timings(whole)) != whole else text

    known = stage.invocation.memos.untimed_ids
    if result.id not in known:
        text = result.text if result.provenance.by else untimed(result.text)
        known[result.id] = replace(result, text=text, handoff=untimed(result.handoff)).id
    return known[result.id]


def _untimed_prompt(stage: StageRun) -> dict[str, Any]:
    """Returns the prompt without the times that it quotes from other stages. Those in its own words count."""
    own = stage.settings
    written = f"{own.prompt}\n{own.system or ''}"
    if without_timings(written) == written and str(stage.blobs.shown_folder) not in written:
        return {}
    untimed = _rendered_with(stage, without_timings, ("text", "stderr", "handoff"))
    return {"prompt": untimed.prompt, "system": untimed.system}


def _speaks_of_git(stage: StageRun) -> bool:
    """Whether its own prompt speaks of git, vars and item included, but not what it quotes from other stages."""
    if not GIT_WORDS.search(f"{stage.settings.prompt}\n{stage.settings.system or ''}"):
        return False
    own = _rendered_with(stage, lambda text: GIT_WORDS.sub("x", text), None)
    return bool(GIT_WORDS.search(f"{own.prompt}\n{own.system or ''}"))


def _named_in_prompt(stage: StageRun, paths: Sequence[str]) -> list[str]:
    """Returns the files that its own prompt names, vars and item included, but not what it quotes from other stages."""
    root = str(stage.workspace.repo.root)
    if not (named := named_in(f"{stage.settings.prompt}\n{stage.settings.system or ''}", paths, root)):
        return []
    names = re.compile("|".join(re.escape(posixpath.basename(path)) for path in named))
    own = _rendered_with(stage, lambda text: names.sub("_", text), None)
    return named_in(f"{own.prompt}\n{own.system or ''}", named, root)


def _told(stage: StageRun, prompts: Sequence[object]) -> str:
    """Returns a digest of an agent's prompts and needs, less what the same scripts do differently on other files."""
    nodes, writers = stage.config.pipeline.nodes, stage.invocation.walk.lineage.all_writers(stage.inputs.snapshot)
    needs = [
        untimed_id(stage, need if need.provenance.cli else replace(need, change=Change.none(need.snapshot)))
        for need in stage.inputs.needs
    ]
    before = () if stage.helper else sorted(stage.config.selection.before([stage.node.path]))
    told = [
        [without_positions(prompt) for prompt in prompts if isinstance(prompt, str)],
        needs,
        sorted(writer.result.change.digest for writer in writers if writer.result.provenance.cli),
        [str(nodes[path].written.get("run")) for path in before],
    ]
    return keys.make_key({keys.TOLD: told}, stage.config.placeholders)[keys.TOLD]


def _rendered_with(stage: StageRun, change: Callable[[str], str], fields: Sequence[str] | None) -> Settings:
    """Renders the stage again, with `change` applied to these fields of other stages' results, or to all."""
    if stage.helper:  # it has no template
        return stage.settings
    context = stage.context
    names = [name for name in ("stages", "previous", *(() if fields else ("diff",))) if name in context]

    def changed(name: str) -> Callable[[], Any]:
        return lambda: with_texts_changed(context[name], change, fields)

    try:
        return settings(stage.node, Lazy({name: changed(name) for name in names}, context))
    except TemplateError:  # it parses the text that was changed
        return stage.settings
