import hmac
import time

from loomfile.integrations.channels.lark import sign
from tests.e2e.test_interruptions import claude


def test_each_kind_of_webhook_hears_once_of_the_wait_and_then_of_the_end(folder, lark, slack):
    folder.env |= {
        "LARK_WEBHOOK_URL": f"{lark.url}/hook/lark",
        "LARK_WEBHOOK_SECRET": "lark-signing",
        "SLACK_WEBHOOK_URL": f"{slack.url}/hook/slack",
        "MINE": f"{slack.url}/hook/own",
        "LOOM_WEBHOOK_SECRET": "own-signing",
    }
    folder.pipeline("""
        notify:
          a: {type: lark}
          b: {type: slack, events: failed}
          c: {type: webhook, url: "{{ env.MINE }}"}
        stages:
          gate: {approve: Ship it?}
          ship: {needs: gate, run: exit 7}
    """)
    slack.faults["/hook/slack"] = [(429, "", {"Retry-After": "0"})]
    folder.loom("up", code=3)
    folder.loom("up", code=3)
    folder.loom("approve")
    folder.loom("up", code=1)

    waiting, failed = (hook.body for hook in lark.hooks)
    assert "Ship it?" in str(waiting["card"])
    assert failed["sign"] == sign(failed["timestamp"], "lark-signing")
    assert [hook.body["text"] for hook in slack.hooks if hook.path == "/hook/slack"] == ["project: the run failed"]
    own = [hook for hook in slack.hooks if hook.path == "/hook/own"]
    assert [(hook.body["event"], hook.body["stages"]) for hook in own] == [("waiting", ["gate"]), ("failed", ["ship"])]
    signed = f"{own[1].headers['X-Loom-Timestamp']}.".encode() + own[1].raw
    assert own[1].headers["X-Loom-Signature"] == "sha256=" + hmac.digest(b"own-signing", signed, "sha256").hex()


def test_a_usage_limit_is_told_once_with_its_time(folder, slack):
    claude(folder, "[ -e $OUT/met ] || { touch $OUT/met; limit 2; }")
    folder.env["MINE"] = f"{slack.url}/hook/own"
    folder.pipeline("""
        notify: {own: {type: webhook, url: "{{ env.MINE }}", events: waiting}}
        stages: {work: {cli: claude, prompt: Go., sandbox: false, for_each: [a, b]}}
    """)
    began = time.time()
    folder.loom("up")
    [told] = (hook.body for hook in slack.hooks)
    assert "is waiting for claude's usage limit to reset, until" in str(told) and began < told["until"] < time.time()


def test_the_lark_signature_matches_a_worked_example():
    assert sign("1700000000", "test-secret") == "mbm4Y4oluIPQ00qlBIhX8vAZ0EKv3nw0LuTb91jPL84="


def test_dead_channels_are_reported_without_their_urls_and_the_others_still_send(folder, lark, slack):
    folder.env |= slack.env | {"LOOM_WEBHOOK_URL": f"{lark.url}/hook/a-long-private-part", "ODD": "no-url-at-all"}
    lark.faults["/hook/"] = [(404, "Cannot POST /hook/a-long-private-part", {})]
    folder.pipeline(f"""
        notify:
          unset: {{type: feishu}}
          named: {{type: slack, url: "{{{{ env.NOT_SET }}}}"}}
          odd: {{type: slack, url: "{{{{ env.ODD }}}}"}}
          gone: {{type: webhook}}
          app: {slack.channel("succeeded")}
        stages: {{a: {{run: echo hi}}}}
    """)
    said = folder.loom("up").stderr
    for trouble in ("FEISHU_WEBHOOK_URL", "NOT_SET", "not an http", "HTTP 404"):
        assert trouble in said
    assert "private-part" not in said
    assert "the run succeeded" in slack.card().text


def test_a_notice_names_an_item_by_its_value_and_lists_it_by_its_index(folder, slack):
    folder.env["MINE"] = f"{slack.url}/hook/own"
    folder.pipeline("""
        notify: {own: {type: webhook, url: "{{ env.MINE }}"}}
        stages:
          gate: {for_each: [src/a.py], approve: Ship it?}
    """)
    folder.loom("up", code=3)
    [hook] = slack.hooks
    assert (hook.body["stages"], hook.body["labels"]) == (["gate[0]"], {"gate[0]": "gate[src/a.py]"})
    assert "gate[src/a.py] is waiting" in hook.body["text"] and "loom approve 'gate[src/a.py]'" in hook.body["text"]
