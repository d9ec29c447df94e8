"""Extracts a chat prompt from a record in the OpenAI, ShareGPT, MT-Bench or Alpaca format."""

from collections.abc import Iterator, Mapping
from typing import Any, Literal, NamedTuple

from nextword_bench.data.records import check_surrogates
from nextword_bench.errors import UsageError

_CONVERSATION_KEYS = ("messages", "conversations", "conversation")
_INSTRUCTION_KEYS = ("instruction", "input", "context")  # Dolly has `context` where Alpaca has `input`
CHAT_KEYS = (*_CONVERSATION_KEYS, "turns", *_INSTRUCTION_KEYS, "system")

type Role = Literal["system", "user"]

_ROLES: dict[str, Role] = {"system": "system", "developer": "system", "user": "user", "human": "user"}
_ASSISTANT_ROLES = ("assistant", "gpt", "chatgpt", "model", "bot", "bard", "bing")
_TEXT_PART_TYPES = ("text", "input_text")
_MAX_NAME_CHARACTERS = 30


class Message(NamedTuple):
    role: Role
    content: str


def extract_messages(location: str, fields: Mapping[str, Any]) -> tuple[Message, ...] | None:
    """Return the non-blank messages before the first assistant turn, or None unless `fields` is a chat.

    `fields` has lower-case keys and no None values. `location` is used only in error messages.
    """
    conversation = _find_conversation(fields)
    if conversation is None:
        return None
    messages = [message for message in _parse_messages(location, conversation) if message.content.strip()]
    system = _parse_content(location, fields.get("system"))
    return add_system_message(tuple(messages), system)


def add_system_message(messages: tuple[Message, ...], system: str | None) -> tuple[Message, ...]:
    """Prepend `system` to `messages`, unless it is blank or they have a system message."""
    if not system or system.isspace() or any(message.role == "system" for message in messages):
        return messages
    return Message("system", system), *messages


def _find_conversation(fields: Mapping[str, Any]) -> list[Any] | None:
    """Return the chat in `fields` as a list of messages. It has priority over any `text`.

    Published data sets often add a `text` column that contains the response too.
    """
    for key in _CONVERSATION_KEYS:
        if isinstance(fields.get(key), list):
            return list(fields[key])
    if isinstance(fields.get("turns"), list):  # the user's turns only; a response follows the first
        contents = [turn.get("content") if isinstance(turn, dict) else turn for turn in fields["turns"][:1]]
        return [{"role": "user", "content": content} for content in contents]
    if "prompt" in fields:
        prompt = fields["prompt"]
        is_conversation = isinstance(prompt, list) and any(isinstance(item, dict) for item in prompt)
        return prompt if is_conversation else None
    if isinstance(fields.get("instruction"), str):
        parts = [fields.get(key, "") for key in _INSTRUCTION_KEYS]
        if all(isinstance(part, str) for part in parts):
            return [{"role": "user", "content": "\n\n".join(filter(str.strip, parts))}]
    return None


def _parse_messages(location: str, conversation: list[Any]) -> Iterator[Message]:
    """Yield the messages of `conversation` up to its first assistant turn."""
    for number, item in enumerate(conversation, 1):
        fields = normalize_fields(item)
        role = fields.get("role", fields.get("from"))
        if not isinstance(role, str):
            raise UsageError(
                f'{location}: message {number} has no role; write it as {{"role": "user", "content": "..."}}'
            )
        role = role.strip().lower()
        if role in _ASSISTANT_ROLES:
            return
        if role not in _ROLES:
            raise UsageError(
                f"{location}: message {number} has the role {role[:_MAX_NAME_CHARACTERS]!r}; "
                "use system, user or assistant"
            )
        content = fields.get("content", fields.get("value"))
        if content is None:
            raise UsageError(f'{location}: message {number} has no content; add "content": "..."')
        yield Message(_ROLES[role], _parse_content(location, content))


def normalize_fields(value: Any) -> dict[str, Any]:
    """Return the non-null fields of `value` by stripped, lower-case key. Only a dict has fields."""
    items = value.items() if isinstance(value, dict) else ()
    return {key.strip().lower(): field for key, field in items if field is not None}


def _parse_content(location: str, content: Any) -> str:
    """Return the text of a string, or of a list of text parts, which are joined by line breaks."""
    texts = []
    for part in content if isinstance(content, list) else [] if content is None else [content]:
        fields = normalize_fields(part)
        part_type = fields.get("type", "text")
        if part_type not in _TEXT_PART_TYPES:
            raise UsageError(
                f"{location} has content of the type {str(part_type)[:_MAX_NAME_CHARACTERS]!r}, "
                "and only text is supported; remove that part or the row"
            )
        text = fields.get("text", part)
        if not isinstance(text, str):
            raise UsageError(f"{location} has content that is not text; use a string or a list of text parts")
        texts.append(check_surrogates(location, text))
    return "\n".join(texts)
