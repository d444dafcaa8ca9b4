"""Two replicas behind one address, started by `serve run` with a key."""

import http.client
import json
import os
import re
import subprocess
import urllib.request
from contextlib import closing

import pytest
from common import (
    KEY,
    LONG,
    MODEL,
    SERVE_COMMAND,
    actors,
    ask,
    dashboard,
    finish,
    fresh_text,
    is_alive,
    option,
    processes,
    send,
    wait_until,
)

MAX_REQUESTS = 6


@pytest.fixture(scope="module", autouse=True)
def replicas(cluster, application):
    command = [SERVE_COMMAND, "run", "--non-blocking", "--address", cluster[0], "orihon.ray:app"]
    command += [f"model={MODEL}", "min_replicas=2", f"max_requests={MAX_REQUESTS}"]
    command += ["args=--allow-origin https://friend.example"]
    subprocess.run(command, env={**os.environ, "ORIHON_API_KEY": KEY}, check=True)


def port_of(server):
    return next(each.laddr.port for each in server.net_connections() if not each.raddr)


def unread_requests(server):
    """How many of its connections hold more unread bytes than a health check has."""
    listed = subprocess.check_output(["ss", "-Htn", f"sport = :{port_of(server)}"], text=True)
    return sum(int(line.split()[1]) > 200 for line in listed.splitlines())


def metric(name):
    """The sum over the replicas, each asked on its own port."""
    total = 0
    for server in processes("serve"):
        url = f"http://127.0.0.1:{port_of(server)}/metrics"
        with urllib.request.urlopen(urllib.request.Request(url, None, {"x-api-key": KEY})) as page:
            values = re.findall(rf"^orihon_{name}\S* (\S+)$", page.read().decode(), re.MULTILINE)
        total += sum(map(float, values))
    return total


def wait_until_both_count_as_idle():
    """Serve hears of a new replica late, and may count a finished request for 10 s."""
    wait_until(lambda: len({ask("/health").replica for _ in range(8)}) == 2)


def user(text):
    return {"role": "user", "content": text}


def test_a_stream_gives_the_text_of_a_whole_reply():
    body = {"prompt": "Once", "max_tokens": 200, "temperature": 0, "ignore_eos": True}
    streamed = ask("/v1/completions", {**body, "stream": True})
    *chunks, last = re.findall(r"^data: (.*)$", streamed.text, re.MULTILINE)
    text = "".join(json.loads(chunk)["choices"][0]["text"] for chunk in chunks)
    assert (streamed.headers["content-type"], last) == ("text/event-stream", "[DONE]")
    assert text == ask("/v1/completions", body).json["choices"][0]["text"]


@pytest.mark.parametrize("stream", [False, True])
def test_a_disconnect_cancels_the_work(stream):
    cancelled = metric("requests_cancelled_total")
    with closing(send("/v1/completions", {**LONG, "stream": stream})) as connection:
        if stream:
            assert connection.getresponse().readline().startswith(b"data: ")
        wait_until(lambda: metric("sequences_running"))
    wait_until(lambda: not metric("sequences_running"))
    assert metric("requests_cancelled_total") == cancelled + 1


def test_statuses_and_headers_are_the_servers():
    assert ask("/").headers["content-type"].startswith("text/html")
    assert ask("/health", method="HEAD").status == 200
    assert ask("/v1/models/%74iny?unused=1").json["id"] == "tiny"
    assert ask("//nowhere").json["error"]["message"] == "there is no route //nowhere"
    assert ask("/v1/completions").status == 405
    assert ask("/v1/completions", b"{").status == 400
    assert ask("/v1/messages", b" " * (17 << 20)).json["error"]["type"] == "request_too_large"


def test_the_key_and_the_origin_guard_hold():
    refused = ask("/v1/models", headers={})
    assert (refused.status, refused.headers["www-authenticate"]) == (401, "Bearer")
    assert KEY not in json.dumps(dashboard())

    def from_page(origin):
        return ask("/v1/models", headers={"x-api-key": KEY, "Origin": origin})

    assert from_page("https://stranger.example").status == 403
    assert from_page("http://127.0.0.1:8000").status == 200
    friend = "https://friend.example"
    assert from_page(friend).headers["access-control-allow-origin"] == friend


def test_a_replica_without_gpus_runs_on_its_cpus_and_on_loopback():
    shown = ["--threads", "--device", "--host"]
    options = [[option(server, name) for name in shown] for server in processes("serve")]
    assert options == [["1", "cpu", "127.0.0.1"]] * 2


def cached_tokens(reply):
    usage = reply.json["usage"]
    details = usage.get("prompt_tokens_details") or usage.get("input_tokens_details")
    return details["cached_tokens"] if details else usage["cache_read_input_tokens"]


@pytest.mark.parametrize("route", ["chat/completions", "messages", "responses", "completions"])
def test_a_conversation_stays_with_its_prefix(route):
    for _ in range(4):
        turns, replies = [user(fresh_text())], []
        for _ in range(4):
            body = {
                "responses": {"input": turns, "max_output_tokens": 16},
                "completions": {"prompt": "".join(turn["content"] for turn in turns)},
            }.get(route, {"messages": turns, "max_tokens": 1})
            replies.append(ask(f"/v1/{route}", body))
            turns = [*turns, {"role": "assistant", "content": "Yes."}, user("And?")]
        assert len({reply.replica for reply in replies}) == 1
        assert all(cached_tokens(reply) >= 64 for reply in replies[1:])


def test_conversations_with_one_system_prompt_spread_out():
    wait_until_both_count_as_idle()
    system = {"role": "system", "content": fresh_text()}
    bodies = [{"messages": [system, user(f"{n}?")], "max_tokens": 1} for n in range(24)]
    assert len({ask("/v1/chat/completions", body).replica for body in bodies}) == 2


def test_stored_responses_and_items_are_found():
    def respond(**fields):
        return ask("/v1/responses", {"input": "Go on.", "max_output_tokens": 16, **fields})

    for _ in range(5):
        first = respond(input=fresh_text())
        second = respond(previous_response_id=first.json["id"])
        assert cached_tokens(second) >= 64
        item = {"type": "item_reference", "id": first.json["output"][0]["id"]}
        assert respond(input=[item, user("And?")]).status == 200
        path = f"/v1/responses/{second.json['id']}"
        statuses = [ask(path, method=method).status for method in ["GET", "DELETE", "GET"]]
        assert statuses == [200, 200, 404]
    unknown = respond(previous_response_id="resp_0")
    assert unknown.json["error"]["code"] == "previous_response_not_found"


def test_a_conversation_leaves_a_replica_that_is_full():
    prompt = fresh_text()
    home = ask("/v1/completions", {"prompt": prompt}).replica
    [server] = actors("Replica")[home].children()
    server.suspend()
    try:
        filling = [send("/v1/completions", {"prompt": prompt}) for _ in range(MAX_REQUESTS)]
        wait_until(lambda: unread_requests(server) == MAX_REQUESTS)
        moved = ask("/v1/completions", {"prompt": prompt})
    finally:
        server.resume()
    assert moved.status == 200 and moved.replica != home
    assert {finish(connection).replica for connection in filling} == {home}


@pytest.mark.parametrize("victim", ["actor", "server"])
def test_a_death_fails_only_the_streams_that_had_begun_there(victim):
    wait_until_both_count_as_idle()
    prompt = fresh_text()
    home = ask("/v1/completions", {"prompt": prompt}).replica
    actor = actors("Replica")[home]
    [server] = actor.children()
    body = {**LONG, "stream": True}
    doomed = send("/v1/completions", {**body, "prompt": prompt}).getresponse()
    # Being new, it goes to the replica that is idle.
    spared = send("/v1/completions", {**body, "prompt": fresh_text(), "n": 2}).getresponse()
    assert doomed.headers["x-orihon-replica"] == home != spared.headers["x-orihon-replica"]

    # Frozen, the server takes requests but cannot begin to answer them.
    server.suspend()
    waiting = [send("/v1/completions", {"prompt": prompt, "stream": s}) for s in [False, True]]
    wait_until(lambda: unread_requests(server) == len(waiting))
    (actor if victim == "actor" else server).kill()

    retried = [finish(connection) for connection in waiting]
    assert [(reply.status, reply.replica != home) for reply in retried] == [(200, True)] * 2
    assert spared.read().endswith(b"data: [DONE]\n\n")
    with pytest.raises(http.client.IncompleteRead):
        doomed.read()
    wait_until(lambda: len(actors("Replica").keys() - {home}) == 2)
    assert not is_alive(server) and len(processes("serve")) == 2


def test_a_server_that_hangs_is_killed_and_its_request_retried():
    body = {"prompt": fresh_text()}
    home = ask("/v1/completions", body).replica
    [server] = actors("Replica")[home].children()
    server.suspend()
    assert ask("/v1/completions", body).status == 200
    assert not is_alive(server)
