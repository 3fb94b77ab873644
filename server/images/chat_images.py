"""The images of a chat, on its way to a prompt."""

from collections.abc import Callable

from octavo.model.loader import Model
from octavo.server.errors import RequestError
from octavo.server.images.reader import ImageReader, PromptImage
from octavo.server.images.spans import PromptTile, find_tiles, with_image_tokens
from octavo.server.settings import EngineSettings
from octavo.server.text.chat import Chat


class ChatImages:
    """Reads chats' images for a model, whether or not it can see. Each method may raise RequestError."""

    def __init__(self, model: Model, limits: EngineSettings, free_memory: Callable[[], int]) -> None:
        self._model = model
        self._reader = ImageReader(model.vision, limits, free_memory) if model.vision else None

    def fitted(self, chat: Chat) -> Chat:
        """For a model that cannot see, refuses a user's image, and puts a note in place of a tool's.

        A user can leave an image out. An agent would send one with every later turn, and never recover.
        """
        if self._reader or not chat.images:
            return chat
        if image := next((each for each in chat.images if not each.is_result), None):
            fault = f"{image.path}: this model reads only text, and cannot be shown this image."
            hint = f"That is because {self._model.why_no_vision}. Leave it out, and send text only."
            field = image.path.rpartition("[")[0]
            code = "unsupported_parameter" if field.endswith(".images") else "invalid_value"
            raise RequestError(fault, field, code, hint=hint)
        return chat.with_images_as_notes()

    def read(self, chat: Chat, salt: str) -> list[PromptImage]:
        return self._reader.read(chat.images, salt) if self._reader else []

    def with_tokens(self, prompt: str, images: list[PromptImage]) -> str:
        return with_image_tokens(prompt, self._reader.vision.placeholder, images) if self._reader else prompt

    def tiles(self, prompt: list[int], images: list[PromptImage]) -> list[PromptTile]:
        """Decodes the images, so that a damaged one is refused now, and finds their tiles in the prompt."""
        if not self._reader:
            return []
        for image in images:
            self._reader.check(image)
        image_token = self._model.tokenizer.added_token_id(self._reader.vision.token)
        assert image_token is not None
        return find_tiles(prompt, image_token, images)
