"""Reads the tool calls in what a model has written, so that they can be shown and scored.

Each syntax is a function from an answer to its text and its calls. It raises ValueError if a call is malformed. A model
is read only in the syntax of its own template, because no server would understand it in another.
"""

import ast
import json
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from nbmem.data.conversations import ToolCall

Schemas = Mapping[str, Mapping[str, Any]]  # For each function, the JSON schema of each of its parameters.
Syntax = Callable[[str, Schemas], tuple[str, list[ToolCall]]]

_TAGGED = re.compile(r"<tool_call>(.*?)</tool_call>", re.DOTALL)
_XML_FUNCTION = re.compile(r"\s*<function=([^>\n]+)>(.*)</function>\s*", re.DOTALL)
_XML_PARAMETER = re.compile(r"<parameter=([^>\n]+)>\n?(.*?)\n?</parameter>", re.DOTALL)
_GEMMA_CALL = re.compile(r"<\|tool_call>call:([^{]+)(\{.*?\})<tool_call\|>", re.DOTALL)
_GEMMA_STRING_OR_KEY = re.compile(r'<\|"\|>(.*?)<\|"\|>|(?<=[{,])([^{}\[\],:<]+)(?=:)', re.DOTALL)
_PYTHON_LIST = re.compile(r"<\|tool_call_start\|>(.*?)<\|tool_call_end\|>", re.DOTALL)
_PYTHON_NAME = re.compile(r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|(?P<name>[^\W\d][\w.-]*)(?=[(=])""", re.DOTALL)
_JSON_CONSTANTS = {"true": True, "false": False, "null": None}


def _call(name: Any, arguments: Any) -> ToolCall:
    if not isinstance(name, str) or not isinstance(arguments, dict):
        raise ValueError("A call has a name, and an object of arguments.")
    return ToolCall(name.strip(), json.dumps(arguments, ensure_ascii=False, default=str))


def _json_calls(text: str) -> list[ToolCall]:
    """Read an object with a name and arguments, or a list of such objects."""
    value = json.loads(text)
    items = value if isinstance(value, list) else [value]
    if not all(isinstance(item, dict) for item in items):
        raise ValueError("A call is an object.")
    return [_call(item.get("name"), item.get("arguments", item.get("parameters"))) for item in items]


def _tagged_json(answer: str, schemas: Schemas) -> tuple[str, list[ToolCall]]:
    """Qwen3 and Hermes: <tool_call>{"name": "f", "arguments": {"a": 1}}</tool_call>"""
    return _TAGGED.sub("", answer), [call for tagged in _TAGGED.findall(answer) for call in _json_calls(tagged)]


def _bare_json(answer: str, schemas: Schemas) -> tuple[str, list[ToolCall]]:
    """Llama 3: {"name": "f", "parameters": {"a": 1}}"""
    return "", _json_calls(answer.removeprefix("<|python_tag|>"))


def _tagged_xml(answer: str, schemas: Schemas) -> tuple[str, list[ToolCall]]:
    """Qwen3.5: <tool_call><function=f><parameter=a>1</parameter></function></tool_call>"""
    calls = []
    for tagged in _TAGGED.findall(answer):
        function = _XML_FUNCTION.fullmatch(tagged)
        if not function:
            raise ValueError("A call is a <function> element.")
        name, body = function.groups()
        known = schemas.get(name, {})
        calls.append(_call(name, {key: _typed(text, known.get(key)) for key, text in _XML_PARAMETER.findall(body)}))
    return _TAGGED.sub("", answer), calls


def _typed(text: str, schema: Any) -> Any:
    """Return the value that a text without quotes stands for. Only the schema tells the string "7" from a number."""
    if isinstance(schema, dict) and "str" in str(schema.get("type")) and "list" not in str(schema["type"]).lower():
        return text
    for parse in (json.loads, ast.literal_eval):  # The template writes True and None as Python does.
        with suppress(ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
            return parse(text)
    return text


def _gemma(answer: str, schemas: Schemas) -> tuple[str, list[ToolCall]]:
    """Gemma 4: <|tool_call>call:f{a:1,b:<|"|>text<|"|>}<tool_call|>"""

    def quoted(found: re.Match[str]) -> str:
        return json.dumps(found[2].strip() if found[1] is None else found[1])

    calls = []
    for name, arguments in _GEMMA_CALL.findall(answer):
        calls.append(_call(name, _literal(_GEMMA_STRING_OR_KEY.sub(quoted, arguments))))
    return _GEMMA_CALL.sub("", answer), calls


def _python(answer: str, schemas: Schemas) -> tuple[str, list[ToolCall]]:
    """LFM2.5: <|tool_call_start|>[f(a=1), g(b='text')]<|tool_call_end|>"""
    names: dict[str, str] = {}  # A name such as `from` or `get-time` is no Python, so each gets a stand-in.

    def stand_in(found: re.Match[str]) -> str:
        if not found["name"]:
            return found[0]
        names[f"name{len(names)}"] = found["name"]
        return f"name{len(names) - 1}"

    calls = []
    for written in _PYTHON_LIST.findall(answer):
        listed = _parsed(_PYTHON_NAME.sub(stand_in, written))
        for node in listed.elts if isinstance(listed, ast.List) else [listed]:
            if not isinstance(node, ast.Call) or node.args:
                raise ValueError("A call names each of its arguments.")
            arguments = {names.get(str(one.arg)): _literal(ast.unparse(one.value)) for one in node.keywords}
            calls.append(_call(names.get(ast.unparse(node.func)), arguments))
    return _PYTHON_LIST.sub("", answer), calls


def _mistral(answer: str, schemas: Schemas) -> tuple[str, list[ToolCall]]:
    """Ministral 3: [TOOL_CALLS]f[ARGS]{"a": 1}. Older models write a JSON list after [TOOL_CALLS]."""
    text, *written_calls = answer.split("[TOOL_CALLS]")
    calls = []
    for written in written_calls:
        name, has_arguments, arguments = written.partition("[ARGS]")
        if has_arguments:
            calls.append(_call(name.partition("[CALL_ID]")[0], json.loads(arguments)))
        else:
            calls += _json_calls(written)
    return text, calls


def _parsed(source: str) -> ast.expr:
    """Parse a Python expression. Nothing is evaluated."""
    try:
        return ast.parse(source.strip(), mode="eval").body
    except (SyntaxError, MemoryError, RecursionError) as error:
        raise ValueError(str(error)) from None


def _literal(source: str) -> Any:
    """Return a value that is written in JSON, in Python, or in a mixture of the two."""
    with suppress(ValueError):
        return json.loads(source)
    try:
        return ast.literal_eval(_JsonConstants().visit(_parsed(source)))
    except TypeError as error:
        raise ValueError(str(error)) from None


class _JsonConstants(ast.NodeTransformer):
    def visit_Name(self, node: ast.Name) -> ast.expr:
        return ast.Constant(_JSON_CONSTANTS[node.id]) if node.id in _JSON_CONSTANTS else node


SYNTAXES: tuple[Syntax, ...] = (_tagged_json, _tagged_xml, _gemma, _python, _mistral, _bare_json)


def find_syntax(written: str, call: ToolCall) -> Syntax | None:
    """Return the syntax that reads `call` back from what a template has `written` for it, if there is one."""
    for syntax in SYNTAXES:
        with suppress(ValueError):
            _, calls = syntax(written, {})
            if [one.to_dict() for one in calls] == [call.to_dict()]:
                return syntax
    return None


def schemas_of(tools: list[dict[str, Any]] | None) -> Schemas:
    """Return the schema of each parameter of these tools."""
    schemas = {}
    for tool in tools or []:
        parameters = tool["function"].get("parameters")
        if isinstance(parameters, dict) and isinstance(parameters.get("properties"), dict):
            schemas[tool["function"]["name"]] = parameters["properties"]
    return schemas
