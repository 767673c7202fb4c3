"""Tools that clients run, and name only by their type, since the vendors' models know them."""

from gateway.conversation import Json, Tool


def _tool(name: str, description: str, required: list[str], **properties: Json) -> Tool:
    return Tool(
        name, description, {"type": "object", "properties": properties, "required": required}
    )


def _text(description: str, *choices: str) -> Json:
    return {"type": "string", "description": description} | (
        {"enum": list(choices)} if choices else {}
    )


def _list(kind: str, description: str) -> Json:
    return {"type": "array", "items": {"type": kind}, "description": description}


_TIMEOUT = {"type": "integer", "description": "The most milliseconds that it may take"}
_EDITING = {
    "path": _text("The file or folder"),
    "view_range": _list("integer", "For view: the first and the last line, from 1"),
    "file_text": _text("For create: the whole content"),
    "old_str": _text("For str_replace: text that occurs exactly once in the file"),
    "new_str": _text("For str_replace: what takes its place"),
    "insert_line": {"type": "integer", "description": "For insert: the line after which to insert"},
    "insert_text": _text("For insert: the new lines"),
}
_EDITS = ("view", "create", "str_replace", "insert")

# By their type, without its date. The request names them.
ANTHROPIC_TOOLS = {
    "bash": _tool(
        "bash",
        "Runs a command in a bash shell that keeps its state between calls.",
        [],
        command=_text("The command. Required, unless restart is true"),
        restart={"type": "boolean", "description": "Start a new shell"},
    ),
    "text_editor": _tool(
        "str_replace_based_edit_tool",
        "Views, creates and edits text files, and lists folders.",
        ["command", "path"],
        command=_text("What to do", *_EDITS),
        **_EDITING,
    ),
    "memory": _tool(
        "memory",
        "Keeps notes between conversations, in files under /memories. View that folder first.",
        ["command"],
        command=_text("What to do", *_EDITS, "delete", "rename"),
        **_EDITING,
        old_path=_text("For rename: the present path"),
        new_path=_text("For rename: the new path"),
    ),
    "wait": _tool(
        "wait",
        "Waits until a tool call that is still running has a result.",
        [],
        timeout_seconds={"type": "integer", "description": "The longest that it waits"},
    ),
}

# By their type, which is also their name.
OPENAI_TOOLS = {
    "shell": _tool(
        "shell",
        "Runs shell commands, and returns their output.",
        ["commands"],
        commands=_list("string", "The command lines"),
        timeout_ms=_TIMEOUT,
    ),
    "local_shell": _tool(
        "local_shell",
        "Runs a program, and returns its output.",
        ["command"],
        command=_list("string", "The program and its arguments"),
        working_directory=_text("Where it runs"),
        timeout_ms=_TIMEOUT,
    ),
    "apply_patch": _tool(
        "apply_patch",
        "Creates, changes or deletes one file.",
        ["type", "path"],
        type=_text("What to do", "create_file", "update_file", "delete_file"),
        path=_text("The file"),
        diff=_text(
            "To create: every line with + before it. To update: hunks that start with a line @@, "
            "and have a space before each kept line, - before each removed and + before each new"
        ),
    ),
    "tool_search": _tool(
        "tool_search",
        "Finds more tools, which can then be called.",
        ["query"],
        query=_text("What the tool should do"),
    ),
}
