"""How an aside shows in the session that it was asked in: as messages to people, and as notes to the model."""

from turnwire import v1 as pb

LABEL = "aside"
_HEADINGS = {
    pb.ROLE_USER: "While calls were waiting, the user said this, and was answered separately:\n",
    pb.ROLE_ASSISTANT: "While calls were waiting, you answered the user:\n",
}


def is_aside(message: pb.Message) -> bool:
    return message.label == LABEL and message.role != pb.ROLE_APP


def is_from_user(note: pb.Message) -> bool:
    """Whether a note of the history stands for the user's half of an aside."""
    return is_aside(note) and note.content[0].text == _HEADINGS[pb.ROLE_USER]


def as_note(message: pb.Message) -> pb.Message:
    """An answer can land anywhere in the history, where a turn of the model's own could not."""
    if not is_aside(message) or message.role == pb.ROLE_NOTE:
        return message
    content = [pb.Block(text=_HEADINGS[message.role]), *message.content]
    return pb.Message(role=pb.ROLE_NOTE, label=LABEL, content=content, sequence=message.sequence)
