import pytest

from loomfile.model.diagnostics import FileError
from loomfile.spec.load import load
from loomfile.spec.sources import read_user_config
from tests.spec.support import BUILTIN, mistakes, write


@pytest.mark.parametrize(
    ("channel", "via", "said"),
    [
        ("{type: slack, url: 'https://example.com/x'}", "null", "must come from the environment"),
        ("{type: slack, chat: C1, token: \"{{ 'xoxb' }}\"}", "null", "must come from the environment"),
        ("{type: slack, chat: C1}", "team", "has no `approvers`"),
        ("{type: lark}", "team", "cannot be polled"),
        ("{type: webhook}", "teem", "there is no channel `teem`"),
        ("{type: webhook, approvers: a}", "null", "does not take `approvers`"),
        ("{type: slack, approvers: a}", "null", "does nothing without `chat`"),
        ("{type: slack, events: [faild]}", "null", "there is no event"),
        ("{events: failed}", "null", "needs a `type`"),
        ("{type: teams}", "team", "must be"),
        ("slack", "team", "must be a map"),
    ],
)
def test_a_mistake_in_a_channel(tmp_path, channel, via, said):
    (found,) = mistakes(tmp_path, f"notify: {{team: {channel}}}\nstages: {{a: {{approve: Go?, via: {via}}}}}")
    assert said in found.message


def with_config(folder, config):
    pipeline = "clis: {own: {command: [b]}}\nnotify: {noisy: null}\nstages: {a: {cli: own, prompt: x}}"
    write(folder, {"loom.yaml": pipeline, "config.yaml": config})
    return load([folder / "loom.yaml"], lambda name, own: None, BUILTIN, folder / "config.yaml")


def test_the_users_config_lies_beneath_the_pipeline_and_outside_its_digest(tmp_path):
    assert read_user_config(tmp_path / "config.yaml")[:2] == (None, {})
    bare = with_config(tmp_path, "")
    config = """
        cli: own
        models: {claude: opus}
        clis: {own: {like: claude}}
        limits: {claude: 2}
        notify: {me: {type: slack}, noisy: {type: lark}}
    """
    pipeline = with_config(tmp_path, config)
    file = pipeline.graph.source.file
    assert (file.clis["own"].like, file.limits, list(file.notify)) == (None, {"claude": 2}, ["me"])
    assert (pipeline.digest, pipeline.own_files) == (bare.digest, bare.own_files)
    assert read_user_config(tmp_path / "config.yaml")[:2] == ("own", {"claude": "opus"})


def test_mistakes_in_the_users_config_point_there(tmp_path):
    with pytest.raises(FileError) as caught:
        with_config(tmp_path, "cli: clod\nstages: {}\nlimits: {claude: many}\n")
    places = [(each.file.rpartition("/")[2], each.line, each.column) for each in caught.value.diagnostics]
    assert places == [("config.yaml", 1, 6), ("config.yaml", 2, 1), ("config.yaml", 3, 18)]
