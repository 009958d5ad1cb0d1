"""The channels under `notify`: checking them, and rendering one with its credentials."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from loomfile.documents.locations import Map, Report, Scalar, SpecError, choose_from, location_of, map_at
from loomfile.model.errors import TemplateError
from loomfile.spec.fields import flattened, must_be
from loomfile.spec.models import EVENTS, ChannelDef, keys_of, meant
from loomfile.spec.pipeline import Source
from loomfile.spec.settings import rendered
from loomfile.spec.stages import ParsedStage
from loomfile.spec.validation import checked
from loomfile.templates.render import Context
from loomfile.templates.syntax import is_template, parse


class ChannelType(NamedTuple):
    """A type of channel: each credential's key, and the variable that holds it unless the file names another."""

    hook: Mapping[str, str]
    app: Mapping[str, str] = {}
    base_url: str | None = None


def _lark(prefix: str, base_url: str) -> ChannelType:
    hook = {"url": f"{prefix}_WEBHOOK_URL", "secret": f"{prefix}_WEBHOOK_SECRET"}
    return ChannelType(hook, {"app_id": f"{prefix}_APP_ID", "app_secret": f"{prefix}_APP_SECRET"}, base_url)


TYPES = {
    "lark": _lark("LARK", "https://open.larksuite.com"),
    "feishu": _lark("FEISHU", "https://open.feishu.cn"),
    "slack": ChannelType({"url": "SLACK_WEBHOOK_URL"}, {"token": "SLACK_BOT_TOKEN"}, "https://slack.com"),
    "webhook": ChannelType({"url": "LOOM_WEBHOOK_URL", "secret": "LOOM_WEBHOOK_SECRET"}),
}
CREDENTIALS = ("url", "secret", "app_secret", "token")
_APP_KEYS = ("chat", "approvers", "base_url", "poll")


def read_channels(written: Mapping[Any, Any], report: Report) -> dict[str, ChannelDef]:
    """Checks the entries under `notify`, and returns them by name."""
    entries = ((name, each) for name, each in written.items() if each is not None and not name.startswith("x-"))
    return {str(name): _channel(name, each, report) for name, each in entries}


def _channel(name: Scalar, written: Any, report: Report) -> ChannelDef:
    example = "For example: `{type: slack}`."
    if not isinstance(written, Map):
        report.add(location_of(written, name.location), f"`{name}` {must_be('a map', written).message}", example)
        return ChannelDef()
    written = map_at(written.location, meant(written, keys_of(ChannelDef)))
    channel = checked(ChannelDef, written, report)
    if "type" not in written:
        report.add(name.location, f"the channel `{name}` needs a `type`", example)
    for event in _literals(written.get("events")):
        if event not in EVENTS:
            report.add(event.location, f"there is no event `{event}`", choose_from(event, EVENTS))
    if channel.type:
        _check_keys(channel.type, written, report)
    return channel


def _check_keys(type_name: str, written: Map, report: Report) -> None:
    kind = TYPES[type_name]
    app_keys = (*kind.app, *_APP_KEYS) if kind.app else ()
    variables = {**kind.hook, **kind.app}
    for key in written:
        if key in ("type", "events") or key not in keys_of(ChannelDef):
            continue
        if key not in (*kind.hook, *app_keys):
            report.add(key.location, f"a {type_name} channel does not take `{key}`")
        elif key in app_keys and "chat" not in written:
            report.add(key.location, f"`{key}` does nothing without `chat`", "Add the id of the chat to post in.")
        elif key in kind.hook and "chat" in written:
            hint = "With `chat` it posts as the app. Make the webhook a second channel."
            report.add(key.location, f"a channel cannot have both `chat` and `{key}`", hint)
        elif key in CREDENTIALS and not _comes_from_env(written[key]):
            hint = f'Remove it and set {variables[key]}, or write "{{{{ env.NAME }}}}".'
            report.add(
                written.value_location(key), f"`{key}` is a credential, so it must come from the environment", hint
            )


def _comes_from_env(value: Any) -> bool:
    try:
        return is_template(value) and any(found.path[0] == "env" for found in parse(value).references)
    except SpecError:
        return True  # reported with the other templates


def _literals(value: Any) -> Iterator[Scalar]:
    return (each for each in flattened(value) if isinstance(each, Scalar) and not is_template(each))


def check_via(stage: ParsedStage, root: Source, report: Report) -> None:
    """Reports each channel in an approval's `via` that is unknown or cannot take an answer."""
    channels = root.file.notify
    for name in _literals(stage.written.get("via")):
        if name not in channels:
            hint = choose_from(name, channels) or "Define it under `notify`."
            report.add(name.location, f"there is no channel `{name}`", hint)
        elif kind := channels[name].type:
            written = root.written["notify"][name]
            if not TYPES[kind].app or written.get("chat") is None:
                hint = "An approval needs a lark, feishu or slack channel with `chat` and `approvers`."
                report.add(name.location, f"`{name}` is a webhook, which cannot be polled for an answer", hint)
            elif not written.get("approvers"):
                report.add(name.location, f"the channel `{name}` has no `approvers`", "List the ids of who may answer.")


def answering_channels(source: Source) -> list[str]:
    """Returns the names of the channels that have approvers, written out or as a template."""
    return [name for name in source.file.notify if source.written["notify"][name].get("approvers")]


def channel_settings(source: Source, name: str, context: Context) -> ChannelDef:
    """Returns a channel rendered, with its credentials. Raises TemplateError if one is missing."""
    written = source.written["notify"][name]
    keys = meant(written, keys_of(ChannelDef))
    channel = rendered(ChannelDef, written, keys, source.templates, context)
    if unknown := [event for event in channel.events if event not in EVENTS]:
        raise TemplateError(f"there is no event `{unknown[0]}`")
    kind = TYPES[str(channel.type)]
    variables = kind.app if "chat" in keys else kind.hook
    found = {key: context["env"].get(variable, "").strip() for key, variable in variables.items() if key not in keys}
    if missing := [variables[key] for key, value in found.items() if not value and key != "secret"]:
        raise TemplateError(f"the environment has no {' or '.join(missing)}")
    if empty := [key for key in (*variables, "chat") if key in keys and not getattr(channel, key)]:
        raise TemplateError(f"`{empty[0]}` is empty once rendered")
    return channel.model_copy(update={**found, "base_url": (channel.base_url or kind.base_url or "").rstrip("/")})
