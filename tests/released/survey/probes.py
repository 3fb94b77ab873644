"""Requests that between them bring out every field of every reply, whatever the model's weights are."""

LETTER = 70  # the token of one ASCII letter
SAMPLING = {
    "logit_bias": {str(LETTER): 100},
    "temperature": 0.5,
    "top_k": -1,
    "top_p": 0.9,
    "min_p": 0.1,
    "typical_p": 0.9,
    "presence_penalty": 0.1,
    "frequency_penalty": 0.1,
    "repetition_penalty": 1.1,
    "seed": 1,
    "stop": "never",
    "stop_token_ids": [1],
    "min_tokens": 1,
    "ignore_eos": True,
    "cache_salt": "salt",
    "max_tokens": 2,
    "stream_options": {"include_usage": True},
}
# Clients send these unasked, so they must never be refused.
HINTS = {"user": "u", "metadata": {"a": "b"}, "store": False, "service_tier": "auto", "prompt_cache_key": "k"}
SCHEMA = {"type": "object", "properties": {"a": {"const": 1}}, "required": ["a"]}
FUNCTION = {"name": "f", "description": "Does it.", "parameters": SCHEMA, "strict": True}
NO_REASONING = {"logit_bias": {"30": -100}}  # without "<", a reply cannot start with <think>
CHOICE = {"structured_outputs": {"choice": ["yes"]}, **NO_REASONING}
QUESTION = [{"role": "user", "content": "Hi"}]
HISTORY = [
    {"role": "developer", "content": [{"type": "text", "text": "Be brief."}]},
    *QUESTION,
    {"role": "assistant", "tool_calls": [{"id": "1", "function": {"name": "f", "arguments": "{}"}}]},
    {"role": "tool", "tool_call_id": "1", "content": "Done"},
]
ITEMS = [
    {"role": "user", "content": [{"type": "input_text", "text": "Hi"}]},
    {"type": "function_call", "call_id": "1", "name": "f", "arguments": "{}"},
    {"type": "function_call_output", "call_id": "1", "output": "Done"},
]
# Without "h" and "he", a tag can only go on as <tool_call>.
CALL = {"logit_bias": {"74": -100, "260": -100}, "parallel_tool_calls": False, "seed": 1, "max_tokens": 200}

# Each is sent both plain and streamed.
GENERATING = {
    "/v1/completions": [
        {"prompt": ["Hi", [5, 6]], "n": 2, "echo": True, "logprobs": 1, **SAMPLING, **HINTS},
        {"prompt": "Hi", **CHOICE},
    ],
    "/v1/chat/completions": [
        {"messages": HISTORY, "logprobs": True, "top_logprobs": 1, **SAMPLING, **HINTS},
        {"messages": QUESTION, **CHOICE},
        {"messages": QUESTION, "reasoning_effort": "low", **SAMPLING},
        {
            "messages": QUESTION,
            "tools": [{"type": "function", "function": FUNCTION}],
            "tool_choice": "required",
            **CALL,
        },
    ],
    "/v1/responses": [
        {"input": ITEMS, "instructions": "Be brief.", "top_logprobs": 1, **SAMPLING, **HINTS},
        {
            "input": "Hi",
            "text": {"format": {"type": "json_schema", "name": "a", "schema": SCHEMA}},
            **NO_REASONING,
        },
        {"input": "Hi", "reasoning": {"effort": "low"}, **SAMPLING},
        {
            "input": "Hi",
            "tools": [{"type": "function", **FUNCTION}],
            "tool_choice": {"type": "function", "name": "f"},
            **CALL,
        },
    ],
    "/v1/messages": [
        {"messages": QUESTION, "system": "Be brief.", "stop_sequences": ["never"], **SAMPLING},
        {"messages": QUESTION, "thinking": {"type": "adaptive"}, **SAMPLING},
        {
            "messages": QUESTION,
            "tools": [{"name": "f", "input_schema": SCHEMA}],
            "tool_choice": {"type": "tool", "name": "f"},
            **CALL,
            "parallel_tool_calls": None,
        },
    ],
}
# These go on for far longer than a client that does not read will let them.
ENDLESS = {
    "/v1/completions": {"prompt": "Hi", "logprobs": 20},
    "/v1/chat/completions": {"messages": QUESTION, "logprobs": True, "top_logprobs": 20},
    "/v1/responses": {"input": "Hi", "top_logprobs": 20},
}
RANKING = {"query": "a", "documents": ["b", {"text": "c"}], "top_n": 1}
OTHERS = [
    ("/v1/embeddings", {"input": ["a", "b"], "dimensions": 4}),
    ("/v1/embeddings", {"input": [5, 6], "encoding_format": "base64"}),
    ("/v1/rerank", RANKING),
    ("/v2/rerank", RANKING),
    ("/rerank", RANKING),
    ("/tokenize", {"prompt": "Hi", "return_token_strs": True}),
    ("/tokenize", {"messages": QUESTION}),
    ("/detokenize", {"tokens": [LETTER]}),
    ("/v1/completions/render", {"prompt": "Hi"}),
    ("/v1/chat/completions/render", {"messages": QUESTION}),
    ("/v1/responses/render", {"input": "Hi"}),
    ("/v1/responses/input_tokens", {"input": "Hi"}),
    ("/v1/messages/render", {"messages": QUESTION}),
    ("/v1/messages/count_tokens", {"messages": QUESTION}),
]
REFUSED = [
    ("/v1/completions", {}),
    ("/v1/completions", {"prompt": "Hi", "temperature": "hot"}),
    ("/v1/completions", {"prompt": "Hi", "model": "another"}),
    ("/v1/completions", {"prompt": [LETTER] * 9000}),
    ("/v1/completions", {"prompt": "a" * 100_001}),
    ("/v1/chat/completions", {}),
    ("/v1/responses", {}),
    ("/v1/responses", {"input": "Hi", "previous_response_id": "resp_absent"}),
    ("/v1/messages", {}),
    ("/v1/embeddings", {}),
    ("/absent", {}),
]
READING = [
    ("GET", "/"),
    ("HEAD", "/"),
    ("GET", "/health"),
    ("HEAD", "/health"),
    ("GET", "/v1/models"),
    ("GET", "/v1/models/tiny"),
    ("GET", "/v1/models/another"),
    ("GET", "/v1/responses/resp_absent"),
    ("GET", "/v1/responses/resp_absent/input_items"),
    ("DELETE", "/v1/responses/resp_absent"),
    ("GET", "/stats"),
    ("GET", "/metrics"),
    ("PUT", "/v1/completions"),
]
