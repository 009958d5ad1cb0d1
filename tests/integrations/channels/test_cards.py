"""Approvals in chat, through the real command."""

import pytest

from tests.e2e.project import PATIENCE, until

pytestmark = pytest.mark.slow

GATE = "gate: {approve: Ship it?, via: team}"


def write(project, chat, *stages, top=""):
    project.env |= chat.env
    project.pipeline(f"{top}\nnotify: {{team: {chat.channel()}}}\nstages:\n" + "".join(f"  {s}\n" for s in stages))


def test_a_card_shows_the_work_and_only_an_approver_passes_it_after_a_restart(project, chat):
    write(project, chat, "a: {run: echo 1 > app.txt; echo made it}", "gate: {needs: a, approve: Ship it?, via: team}")
    project.loom("up", code=3)
    card = chat.card()
    for shown in ("Ship it?", "made it", "app.txt | 1 +", "reply yes", "loom approve gate"):
        assert shown in card.text

    card.reactions += [("eve", chat.UP, True), ("ann", chat.UP, False), ("ann", "SMILE", True)]
    card.replies += [("eve", "yes", False), ("eve", "no", False), ("ann", "yes, but not today", False)]
    project.loom("up", code=3)

    card.reactions.append(("bob", chat.UP, True))
    project.loom("up")
    assert len(chat.cards) == 1
    assert "Approved by bob in team" in card.text


def test_a_thumbs_down_waits_for_its_reason_which_goes_back_to_the_agent(project, chat):
    gate = "gate: {needs: plan, approve: Good?, revise: plan, choices: [ship, hold], via: team}"
    write(project, chat, "plan: {cli: fake, prompt: Plan}", gate)
    engine = project.start("up", "--wait")
    first = chat.card()
    first.reactions.append(("ann", chat.DOWN, True))
    until(lambda: "ann said no" in first.text)
    first.replies.append(("ann", "use tabs", True))
    chat.card(1).replies.append(("bob", "Hold", False))
    assert engine.wait(PATIENCE) == 0
    assert "use tabs" in project.calls()[1]["prompt"]
    assert "Rejected by ann in team: use tabs" in first.text
    assert project.show("gate")["outputs"] == {"choice": "hold"}


@pytest.mark.parametrize(
    ("faster", "code", "verdict"), [("lark", 0, "Approved by ann in a"), ("slack", 1, "Rejected by bob in b: too soon")]
)
def test_of_two_answers_at_once_one_stands_and_both_cards_show_it(folder, lark, slack, faster, code, verdict):
    folder.env |= lark.env | slack.env
    folder.pipeline(f"""
        notify: {{a: {lark.channel()}, b: {slack.channel()}}}
        stages: {{gate: {{approve: Ship it?, via: [a, b]}}}}
    """)
    folder.loom("up", code=3)
    lark.card().reactions.append(("ann", lark.UP, True))
    slack.card().replies.append(("bob", "no: too soon", True))
    first, second = (lark, slack) if faster == "lark" else (slack, lark)
    with second.lock:  # holds back its replies, so that the test decides which answer is read first
        engine = folder.start("up")
        until(lambda: verdict in first.card().text)
    assert engine.wait(PATIENCE) == code
    assert verdict in lark.card().text
    assert verdict in slack.card().text


def test_a_kill_between_the_post_and_its_record_makes_no_second_card(folder, chat):
    write(folder, chat, GATE)
    chat.stall_posts = True
    engine = folder.start("up", "--wait")
    chat.card().reactions.append(("ann", chat.UP, True))
    engine.kill()
    engine.wait()
    chat.stall_posts = False
    folder.loom("up")
    assert len(chat.cards) == 1


def test_without_leave_to_read_slack_it_says_that_a_card_may_be_missing(folder, slack):
    write(folder, slack, GATE)
    slack.faults["chat.postMessage"] = [(502, "Bad Gateway", {})]
    slack.may_read = False
    assert "a card may be missing" in folder.loom("up", code=3).stderr
    assert "missing_scope" in folder.loom("up", code=3).stderr
    assert slack.cards == []


def test_lark_outlasts_rate_limits_an_expired_token_and_a_missing_scope(folder, lark):
    write(folder, lark, GATE)
    limited = {"x-ogw-ratelimit-reset": "0"}
    lark.faults["POST /open-apis/im"] = [(429, {"code": 99991400}, limited), (400, {"code": 230020}, limited)]
    lark.may_read = False
    engine = folder.start("up", "--wait")
    until(lambda: "only reactions count" in engine.log.read_text())
    with lark.lock:
        lark.token = "t-2"
        lark.card().reactions.append(("ann", lark.UP, True))
    assert engine.wait(PATIENCE) == 0
    assert engine.log.read_text().count("channel team") == 1


def test_a_refusing_channel_is_reported_once_and_the_terminal_still_answers(folder, lark):
    write(folder, lark, GATE)
    lark.faults["POST /open-apis/im"] = [(200, {"code": 230002, "msg": "not in the-app-credential"}, {})] * 99
    engine = folder.start("up", "--wait")
    until(lambda: len(lark.faults["POST /open-apis/im"]) < 98)
    folder.loom("approve")
    assert engine.wait(PATIENCE) == 0
    assert engine.log.read_text().count("230002: not in ***") == 1


def test_cards_that_no_longer_count_say_so(folder, lark):
    write(folder, lark, GATE)
    folder.loom("up", code=3)
    lark.card().reactions.append(("ann", lark.UP, True))
    folder.edit("Ship it?", "Ship all of it?")
    engine = folder.start("up", "--wait")
    until(lambda: "a newer question" in lark.card().text)
    second = lark.card(1)
    engine.terminate()
    assert engine.wait(PATIENCE) == 130
    assert "the run was cancelled" in second.text


def test_a_question_from_inside_a_stage_is_answered_by_a_reply(folder, lark):
    write(folder, lark, "a: {run: loom ask 'Which port?'}")
    engine = folder.start("up", "--wait")
    lark.card().replies += [("eve", "1", False), ("ann", "no lower than 8000", False)]
    assert engine.wait(PATIENCE) == 0
    assert folder.show("a")["text"] == "no lower than 8000"


def test_text_is_masked_disarmed_and_cut_to_size(folder, chat):
    folder.env["PLAIN"] = "open<&>sesame"
    folder.write("said", "<!here> @everyone <at id=all></at> <@U1> open<&>sesame \x1b[1m" + '"界&open<&>sesame' * 9000)
    gate = "gate: {needs: [a, b, c], approve: '{{ stages.a.text }}', via: team}"
    write(folder, chat, *(f"{name}: {{run: cat said}}" for name in "abc"), gate, top="secrets: PLAIN")
    folder.loom("up", code=3)
    text = chat.card().text
    assert "characters cut" in text
    assert "loom approve gate" in text
    for absent in ("<!here", "@everyone", "<at ", "<@U1", "open<", "open&", "sesame", "\\u001b"):
        assert absent not in text


def test_every_one_of_many_gates_gets_its_card_before_loom_leaves(folder, lark):
    write(folder, lark, "gate: {for_each: range(6), approve: 'Ship {{ item }}?', via: team}")
    folder.loom("up", code=3)
    assert len(lark.cards) == 6


def test_down_with_no_engine_closes_the_card(folder, lark):
    write(folder, lark, GATE)
    folder.loom("up", code=3)
    assert "gave up waiting" not in folder.loom("down").stderr
    assert "the run was cancelled" in lark.card().text
