"""The session's todo list."""

from collections.abc import Mapping, Sequence
from typing import Any

from turnwire import v1 as pb
from turnwire_server.tools.builtins.definition import define
from turnwire_server.tools.source import Answered, text_answer

MAX_TODOS = 50

_ITEM = {
    "type": "object",
    "properties": {
        "id": {"type": "string", "minLength": 1, "maxLength": 40},
        "text": {"type": "string", "maxLength": 200},
        "status": {"type": "string", "enum": ["pending", "in_progress", "completed", "cancelled"]},
    },
    "required": ["id"],
}
DEFINITION = define(
    "todo",
    "Keep a todo list for a long task. It returns the whole list. Leave out todos to only read it.",
    {
        "todos": {"type": "array", "items": _ITEM, "maxItems": MAX_TODOS},
        "merge": {"type": "boolean", "description": "true updates or adds items by id; false replaces the list"},
    },
    [],
    intent="Keep the todo list",
    exclusive=True,
)


def update(current: Sequence[pb.Todo], arguments: Mapping[str, Any]) -> Answered:
    if "todos" not in arguments:
        return text_answer(_render(current))
    todos = {todo.id: todo for todo in current} if arguments.get("merge") else {}
    for item in arguments["todos"]:
        before = todos.get(item["id"], pb.Todo(status="pending"))
        if not (text := " ".join(item.get("text", "").split()) or before.text):
            problem = f"The item {item['id']!r} needs a text. To change an item that exists, set merge to true."
            return text_answer(problem, is_error=True)
        todos[item["id"]] = pb.Todo(id=item["id"], text=text, status=item.get("status", before.status))
    if len(todos) > MAX_TODOS:
        return text_answer(f"The list may hold {MAX_TODOS} items. Replace it with a shorter one.", is_error=True)
    changed = pb.TodosChanged(todos=todos.values())
    return text_answer(_render(changed.todos), events=[pb.Event(todos_changed=changed)])


def _render(todos: Sequence[pb.Todo]) -> str:
    return "\n".join(f"- {todo.id} ({todo.status}): {todo.text}" for todo in todos) or "The list is empty."
