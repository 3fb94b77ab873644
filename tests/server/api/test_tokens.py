"""/tokenize and /detokenize"""

import json

from tests.support.real import CHATS, SMOLLM, TEXTS
from tests.support.tiny import GOLDEN

EXPECTED = json.loads((GOLDEN / "real.json").read_text())[SMOLLM]


def test_a_prompt_there_and_back(smollm):
    for text, ids in zip(TEXTS, EXPECTED["ids"], strict=True):
        reply = smollm.http.post("/tokenize", json={"prompt": text}).json()
        assert (reply["tokens"], reply["count"], reply["max_model_len"]) == (ids, len(ids), 2048)
        assert smollm.http.post("/detokenize", json={"tokens": ids}).json() == {"prompt": text}


def test_messages_have_the_ids_of_transformers(smollm):
    assert [
        smollm.http.post("/tokenize", json={"messages": chat}).json()["tokens"] for chat in CHATS
    ] == EXPECTED["chats"]


def test_the_count_is_what_a_chat_uses(smollm):
    fields = {"messages": CHATS[0], "tools": [{"type": "function", "function": {"name": "now"}}]}
    assert (
        smollm.http.post("/tokenize", json=fields).json()["count"]
        == smollm.chat(**fields, max_tokens=1).usage.prompt_tokens
    )


def test_refused(server):
    assert "prompt or messages" in server.refusal("/tokenize").message
    assert server.refusal("/detokenize", tokens=[301]).param == "tokens"
