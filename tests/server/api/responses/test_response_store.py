"""The stored responses of /v1/responses."""

import random
import tracemalloc
from contextlib import suppress

import openai
import pytest
from openai.types.responses import ResponseItemList

from octavo.server.errors import RequestError
from octavo.server.protocol.openai.response_store import ResponseStore, StoredItem, Turn
from tests.support.scripted import scripted
from tests.support.servers import error_of, eventually, hosting, strict

TOOLS = [{"type": "function", "name": "now", "parameters": {"properties": {}}}]
CALL = '<tool_call>\n{"name": "now", "arguments": {}}\n</tool_call>'


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    with scripted(tmp_path_factory.mktemp("scripted"), "thinks", api_key=("none", "other")) as server:
        server.http.headers["Authorization"] = "Bearer none"
        yield server


def create(server, text="Hi", **fields):
    body = {"input": text, "temperature": 0, "max_output_tokens": 80 if hasattr(server, "backend") else 1}
    return strict(server.client.responses.create(model=server.model, extra_body=body | fields))


def tokens(server, **body):
    return server.http.post("/v1/responses/render", json=body).raise_for_status().json()["token_ids"]


def why_gone(server, response_id):
    """Returns the message of the 404, after checking that every use of the id gets it."""
    path = f"/v1/responses/{response_id}"
    replies = [server.http.get(path), server.http.get(f"{path}/input_items"), server.http.delete(path)]
    assert [reply.status_code for reply in replies] == [404] * 3
    (message,) = {error_of(reply).message for reply in replies}
    for route in ("", "/render", "/input_tokens"):
        error = server.refusal(f"/v1/responses{route}", 404, input="a", previous_response_id=response_id)
        assert (error.param, error.code) == ("previous_response_id", "previous_response_not_found")
        assert error.message.startswith(message)
    return message.replace(response_id, "ID")


def test_a_chain_has_the_prompt_of_its_whole_history(model):
    model.backend.say(f"<think>Hm.</think>Looking.{CALL}")
    first = create(model, "When?", tools=TOOLS, instructions="Not carried over.")
    result = {"type": "function_call_output", "call_id": first.output[2].call_id, "output": "Noon"}
    model.backend.say("At noon.")
    second = create(model, [result], tools=TOOLS, previous_response_id=first.id)
    assert second.previous_response_id == first.id

    thanks = {"role": "user", "content": "Thanks"}
    outputs = [[item.to_dict() for item in each.output] for each in (first, second)]
    history = [{"role": "user", "content": "When?"}, *outputs[0], result, *outputs[1], thanks]
    expected = tokens(model, input=history, instructions="New.")
    assert "assistant Hm.Looking." in model.runtime.model.tokenizer.decode(expected)
    chained = {"previous_response_id": second.id, "input": "Thanks", "instructions": "New."}
    assert tokens(model, **chained) == expected
    assert strict(model.client.responses.input_tokens.count(**chained)).input_tokens == len(expected)
    referred = [{"type": "item_reference", "id": item["id"]} if "id" in item else item for item in history]
    referred[1] = {"id": referred[1]["id"]}
    assert tokens(model, input=referred, instructions="New.") == expected

    model.client.responses.delete(first.id)
    assert "was deleted" in why_gone(model, first.id)
    error = model.refusal("/v1/responses", 404, input=referred)
    assert (error.param, "was deleted" in error.message) == ("input[1].id", True)
    assert tokens(model, **chained) == expected


def test_a_response_is_stored_before_its_last_event(model):
    model.backend.say("Yes.")
    with model.client.responses.create(model=model.model, input="Hi", temperature=0, stream=True) as events:
        response = next(event.response for event in events if event.type == "response.completed")
        assert strict(model.client.responses.retrieve(response.id)) == response
    assert response.store
    with pytest.raises(openai.BadRequestError, match="comes whole"):
        model.client.responses.retrieve(response.id, stream=True)


def test_input_items_come_in_pages(model):
    model.backend.say(f"<think>Hm.</think>So.{CALL}")
    first = create(model, [{"role": "user", "content": text, "id": "same"} for text in "AB"], tools=TOOLS)
    result = {"type": "function_call_output", "call_id": first.output[2].call_id, "output": "Noon"}
    second = create(model, [result], previous_response_id=first.id)
    path = f"/v1/responses/{second.id}/input_items"
    page = ResponseItemList.model_validate_json(model.http.get(path).text, strict=True)
    kinds = ["message", "message", "reasoning", "message", "function_call", "function_call_output"]
    assert [item.type for item in reversed(page.data)] == kinds
    assert (page.first_id, page.last_id, page.has_more) == (page.data[0].id, "same", False)
    ids = [item.id for item in page.data]
    assert len(set(ids)) == len(ids)
    assert [item.id for item in model.client.responses.input_items.list(second.id, limit=4)] == ids
    assert [
        item.id for item in model.client.responses.input_items.list(second.id, limit=1, order="asc")
    ] == ids[::-1]
    for param, value in [("limit", "0"), ("limit", "x"), ("order", "up"), ("after", "absent")]:
        assert error_of(model.http.get(path, params={param: value})).param == param


def test_another_keys_id_reads_as_a_made_up_one(model):
    model.backend.say("Secret.")
    kept, deleted = create(model), create(model)
    model.client.responses.delete(deleted.id)
    model.http.headers["Authorization"] = "Bearer other"
    try:
        assert why_gone(model, kept.id) == why_gone(model, deleted.id) == why_gone(model, "resp_" + "0" * 44)
        model.refusal("/v1/responses", 404, input=[{"type": "item_reference", "id": kept.output[0].id}])
    finally:
        model.http.headers["Authorization"] = "Bearer none"
    assert model.http.get(f"/v1/responses/{kept.id}").json()["output"][0]["content"][0]["text"] == "Secret."


def test_an_id_that_has_gone_says_why(tiny_runtime):
    with hosting(tiny_runtime, response_store_bytes=8000, max_body_bytes=9000) as server:
        unstored = create(server, store=False)
        large = create(server, metadata={"note": "a" * 8000})
        assert (unstored.store, large.store) == (False, False)
        assert "store: false" in why_gone(server, unstored.id)
        assert "does not fit" in why_gone(server, large.id)
        first, *_, last = (create(server) for _ in range(4))
        assert "was evicted" in why_gone(server, first.id)
        references = [{"id": last.output[0].id}] * 100
        assert "--max-body-bytes" in server.refusal("/v1/responses", 413, input=references).message
    with hosting(tiny_runtime, response_store_bytes=0) as server:
        assert "restart" in why_gone(server, last.id)
        assert "--response-store-bytes 0" in why_gone(server, create(server).id)


def test_old_responses_leave_the_memory_unasked(tiny_runtime):
    with hosting(tiny_runtime, response_store_seconds=1) as server:
        response = create(server)
        assert response.store
        eventually(lambda: server.app.state.response_store.num_bytes == 0)
        assert "has expired" in why_gone(server, response.id)


def save(store, owner=b"", previous=None, size=1000):
    response_id = store.new_id("resp")
    turn = Turn(previous, [StoredItem(store.new_id("msg"), bytes(size))], [])
    store.save(owner, response_id, bytes(size), turn)
    return response_id, turn


def test_a_long_chain_takes_linear_memory_and_outlives_its_start():
    now = 0
    store = ResponseStore(10**9, 10, clock=lambda: now)
    tracemalloc.start()
    first_id, turn = save(store)
    for _ in range(2999):
        _, turn = save(store, previous=turn)
    used, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert used <= store.num_bytes <= 3000 * 4000

    now = 9
    last_id, _ = save(store, previous=turn)
    now = 10
    with pytest.raises(RequestError, match="expired"):
        store.response(b"", first_id)
    assert len(store.response(b"", last_id).turn.context()) == 3001
    now = 19
    store.drop_expired()
    assert store.num_bytes == 0


def test_one_key_cannot_push_out_another_that_holds_less():
    store = ResponseStore(50_000, 10)
    modest, _ = save(store, b"a")
    for size in [1000] * 50 + [24_000]:
        save(store, b"b", size=size)
    assert store.response(b"a", modest)


def test_the_bytes_counted_are_those_that_stored_responses_lead_to():
    rng = random.Random(0)
    store = ResponseStore(40_000, 10**6)
    turns = {}
    for _ in range(400):
        # The previous turn may have gone by the time that its successor is saved.
        previous = rng.choice([None, *list(turns.values())[-12:]])
        response_id, turn = save(store, previous=previous, size=rng.randrange(3000))
        turns[response_id] = turn
        stored = {}
        for each in list(turns)[-40:]:
            with suppress(RequestError):
                stored[each] = store.response(b"", each)
        reachable = {turn for response in stored.values() for turn in response.turn.chain()}
        held = sum(turn.own_bytes for turn in reachable) + sum(len(each.json) for each in stored.values())
        assert store.num_bytes == held <= 40_000
        if stored and rng.random() < 0.3:
            store.delete(b"", rng.choice(list(stored)))
