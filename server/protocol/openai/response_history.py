"""What one request takes from the stored responses and adds to them, and how their items are listed."""

from collections.abc import Iterable, Mapping

import pydantic_core

from octavo.server.errors import RequestError
from octavo.server.protocol.json_limits import parse_body
from octavo.server.protocol.openai.response_items import Item
from octavo.server.protocol.openai.response_store import Absence, ResponseStore, StoredItem, Turn
from octavo.server.protocol.replies import Json
from octavo.server.protocol.validation import required, validate
from octavo.server.settings import AppSettings

_LONGEST_ID = 256  # of an item, if the client chose it
_DEFAULT_PAGE = 20
_LONGEST_PAGE = 100


class History:
    """A request's conversation, with all that it refers to in the store."""

    def __init__(
        self, store: ResponseStore, owner: bytes, previous_id: str | None, items: list[Item]
    ) -> None:
        """Looks up the request's ids, or raises a 404. What it finds is of no use before `read`."""
        self.store = store
        self.owner = owner
        self.previous = (
            store.response(owner, previous_id, "previous_response_id").turn if previous_id else None
        )
        self.earlier: list[Item] = []  # the items of the previous response and of the ones before it
        self.inputs = list(items)  # the request's own, with each reference replaced by its item
        self._chain = [*self.previous.context(), *self.previous.outputs] if self.previous else []
        self._referred = {
            number: store.item(owner, required(item.id, f"input[{number}].id"), f"input[{number}].id")
            for number, item in enumerate(items)
            if item.type == "item_reference"
        }
        self.stored_bytes = sum(len(item.json) for item in (*self._chain, *self._referred.values()))

    def read(self, limits: AppSettings) -> None:
        """Parses the stored items within the limits of a body, since a few ids can stand for any amount."""
        if self.stored_bytes > limits.max_body_bytes:
            fault = f"The stored items that the request refers to have over {limits.max_body_bytes:,} bytes."
            hint = "Start a shorter conversation, or raise --max-body-bytes."
            raise RequestError(fault, "input", "request_too_large", 413, hint=hint)
        text = _json_array([*self._chain, *self._referred.values()])
        items = [
            validate(Item, each) for each in parse_body(text, limits.max_json_depth, limits.max_json_values)
        ]
        self.earlier = items[: len(self._chain)]
        for number, item in zip(self._referred, items[len(self._chain) :], strict=True):
            self.inputs[number] = item

    def stored_inputs(self, *, keeps_images: bool) -> list[StoredItem]:
        """Encodes the request's items, which must be valid. Paging needs each to have an id of its own."""
        taken = {item.id for item in self.earlier}
        stored = []
        for item in self.inputs:
            if not item.is_left_out:
                is_usable = item.id not in taken and len(item.id or "") <= _LONGEST_ID
                item_id = item.id if item.id and is_usable else self.store.new_id(_id_prefix(item))
                taken.add(item_id)
                stored.append(_encoded(item, item_id, keeps_images=keeps_images))
        return stored


class Recorder:
    """Gives one response its ids, and stores it when it is done."""

    def __init__(self, history: History, inputs: list[StoredItem] | None) -> None:
        """`inputs` is None if the response is not to be stored."""
        self._store = history.store
        self._owner = history.owner
        self._previous = history.previous
        self._inputs = inputs
        self.new_id = self._store.new_id
        self.response_id = self.new_id("resp")
        self._absence = Absence.NOT_ASKED if self._store.is_enabled else Absence.DISABLED
        self._store.note(
            self._owner, [self.response_id], Absence.UNFINISHED if self.stores else self._absence
        )

    @property
    def stores(self) -> bool:
        return self._inputs is not None

    def finish(self, response: Json) -> bool:
        """Stores a finished response if it is to be, and says whether it was."""
        if self._inputs is None:
            self._store.note(self._owner, (item["id"] for item in response["output"]), self._absence)
            return False
        outputs = [_encoded(validate(Item, item), item["id"]) for item in response["output"]]
        turn = Turn(self._previous, self._inputs, outputs)
        return self._store.save(self._owner, self.response_id, pydantic_core.to_json(response), turn)


def input_items_page(turn: Turn, query: Mapping[str, str]) -> bytes:
    """Encodes one page of the items that a response was made from, as its URL's query asks."""
    order = query.get("order", "desc")
    if order not in ("asc", "desc"):
        raise RequestError("order must be 'asc' or 'desc'.", "order", "invalid_value")
    limit = query.get("limit", str(_DEFAULT_PAGE))
    if limit not in map(str, range(1, _LONGEST_PAGE + 1)):
        raise RequestError(f"limit must be from 1 to {_LONGEST_PAGE}.", "limit", "invalid_value")
    items = turn.context() if order == "asc" else turn.context()[::-1]
    if after := query.get("after"):
        ids = [item.id for item in items]
        if after not in ids:
            raise RequestError(
                f"The response has no input item {after!r:.100}.", "after", "item_not_found", 404
            )
        items = items[ids.index(after) + 1 :]
    page = items[: int(limit)]
    fields = {
        "object": "list",
        "first_id": page[0].id if page else None,
        "last_id": page[-1].id if page else None,
        "has_more": len(items) > len(page),
    }
    return pydantic_core.to_json(fields)[:-1] + b',"data":' + _json_array(page) + b"}"


def _json_array(items: Iterable[StoredItem]) -> bytes:
    return b"[" + b",".join(item.json for item in items) + b"]"


def _encoded(item: Item, item_id: str, *, keeps_images: bool = True) -> StoredItem:
    return StoredItem(item_id, pydantic_core.to_json(item.as_resource(item_id, keeps_images=keeps_images)))


def _id_prefix(item: Item) -> str:
    """Returns OpenAI's prefix for the type's ids, which for most types is their initials."""
    initials = "".join(word[0] for word in item.type.split("_"))
    return {"message": "msg", "reasoning": "rs"}.get(item.type, initials)
