"""Reads the tools that a conversation offers, and the calls that it makes, in the forms that data sets have them.

                    tools                        a call                          a result
    OpenAI          {"type", "function"}         `tool_calls`, `function_call`   the role tool, or function
    its Responses   {"type", "name", ...}        an item function_call           an item function_call_output
    ShareGPT        JSON in a text               the role function_call          the role observation
    Hermes          as OpenAI's                  JSON in <tool_call> tags        <tool_response> tags
    Anthropic       {"name", "input_schema"}     a part tool_use                 a part tool_result
    Gemini          `functionDeclarations`       a part functionCall             a part functionResponse
    xLAM            parameters without a schema  an answer that is a list of calls

All become what transformers' chat templates take, which is OpenAI's form with the arguments as an object.
"""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from nbmem.data.cells import BadRow, clean, unpacked
from nbmem.data.conversations import ASSISTANT, TOOL, TOOLS, ToolCall, Turn
from nbmem.data.layouts import plain
from nbmem.data.tables import is_empty

_ARGUMENT_KEYS = ("arguments", "parameters", "args", "input")
_SCHEMA_KEYS = ("parameters", "input_schema", "inputSchema")
_CALL_KEYS = frozenset({"name", "id", "call_id", "type", "index", *_ARGUMENT_KEYS})
_TAGGED_CALL = re.compile(r"<tool_call>(.*?)</tool_call>", re.DOTALL)
_TAGGED_RESULT = re.compile(r"<tool_response>(.*?)</tool_response>", re.DOTALL)


# Tools.


def read_tools(value: Any) -> list[dict[str, Any]]:
    """Return the tools in a cell, each in OpenAI's form."""
    value = unpacked(value)
    if is_empty(value):
        return []
    tools = []
    for item in map(unpacked, value if isinstance(value, list) else [value]):
        if not isinstance(item, dict):
            raise BadRow(f"has a tool that is no JSON object: {str(item)[:40]!r}")
        declared = item.get("functionDeclarations") or item.get("function_declarations")
        tools += read_tools(declared) if declared else [_as_openai_tool(_without_nulls(item, keep=("default",)))]
    return tools


def _as_openai_tool(tool: dict[str, Any]) -> dict[str, Any]:
    is_wrapped = isinstance(tool.get("function"), dict)
    stated = tool["function"] if is_wrapped else {key: value for key, value in tool.items() if key != "type"}
    if not isinstance(stated.get("name"), str):
        raise BadRow("has a tool without a name")
    function = {}
    for key, value in stated.items():
        if key in _SCHEMA_KEYS:
            function["parameters"] = _as_schema(unpacked(value))
        else:
            function[key] = value
    return {"type": "function", "function": function}


def _as_schema(parameters: Any) -> Any:
    """Return parameters as a JSON schema. Some data lists only the properties, which templates would not find."""
    if not isinstance(parameters, dict) or not parameters or "properties" in parameters:
        return parameters
    if all(isinstance(value, dict) for value in parameters.values()):
        return {"type": "object", "properties": parameters}
    return parameters


# Calls.


def read_calls(value: Any) -> tuple[ToolCall, ...]:
    """Return the calls in a value that must hold one, or a list of them."""
    value = unpacked(value)
    if is_empty(value):
        return ()
    return tuple(_read_call(unpacked(item)) for item in (value if isinstance(value, list) else [value]))


def _read_call(call: Any) -> ToolCall:
    if not isinstance(call, dict):
        raise BadRow(f"has a tool call that is no JSON object: {str(call)[:40]!r}")
    function = call["function"] if isinstance(call.get("function"), dict) else call
    name = function.get("name")
    if not isinstance(name, str) or not name.strip():
        raise BadRow("has a tool call without a name")
    name = " ".join(clean(name).split())
    unknown = [key for key, value in function.items() if key not in _CALL_KEYS and not is_empty(value)]
    written: Any = next((function[key] for key in _ARGUMENT_KEYS if not is_empty(function.get(key))), {})
    arguments = unpacked(written)
    if not isinstance(arguments, dict):
        raise BadRow(f"calls {name} with arguments that are no JSON object: {str(written)[:40]!r}")
    if unknown and not any(key in function for key in _ARGUMENT_KEYS):
        raise BadRow(f"calls {name} with {unknown[0]} beside its name: put what it is given in an object, arguments")
    identifier = call.get("call_id") or call.get("id") or ""
    return ToolCall(name, as_json(arguments), clean_id(identifier))


def read_calling_text(text: str) -> tuple[str, tuple[ToolCall, ...]]:
    """Return the reasoning and the calls in the text of ShareGPT's function_call."""
    if _TAGGED_CALL.search(text):
        return _split_tagged_calls(text)
    reasoning, tag, calls = text.partition("</think>")
    if tag and text.lstrip().startswith("<think>"):
        return f"{reasoning}{tag}\n\n", read_calls(calls)
    return "", read_calls(text)


def _split_tagged_calls(text: str) -> tuple[str, tuple[ToolCall, ...]]:
    calls = tuple(call for tagged in _TAGGED_CALL.findall(text) for call in read_calls(tagged))
    return _TAGGED_CALL.sub("", text).strip(), calls


def split_parts(parts: Any) -> tuple[Any, tuple[ToolCall, ...], list[tuple[str, Any]]]:
    """Return a content without its parts that are calls or results, those calls, and each result after its id."""
    if not isinstance(parts, list):
        return parts, (), []
    others = []
    calls: tuple[ToolCall, ...] = ()
    results = []
    for part in parts:
        keys = {plain(key): value for key, value in part.items() if value is not None} if isinstance(part, dict) else {}
        if keys.get("type") in ("tool_use", "tool_call", "function_call"):
            calls += read_calls(part)
        elif keys.get("type") == "tool_result":
            results.append((clean_id(keys.get("tooluseid")), keys.get("content")))
        elif "functioncall" in keys:
            calls += read_calls(keys["functioncall"])
        elif isinstance(keys.get("functionresponse"), dict):
            results.append((clean_id(keys["functionresponse"].get("id")), keys["functionresponse"].get("response")))
        else:
            others.append(part)
    if len(others) == len(parts):
        return parts, (), []
    return others or "", calls, results


def as_message(item: dict[str, Any]) -> dict[str, Any]:
    """Return an item of OpenAI's Responses, which has a type and no role, as a message. Other objects stay."""
    if "role" not in item and item.get("type") == "function_call":
        return {"role": ASSISTANT, "tool_calls": [item]}
    if "role" not in item and item.get("type") == "function_call_output":
        return {"role": TOOL, "tool_call_id": item.get("call_id"), "content": item.get("output")}
    return item


# Whole conversations.


def with_tools(turns: Sequence[Turn], tools: Sequence[Mapping[str, Any]]) -> list[Turn]:
    """Return a conversation that begins with its tools, and in which every call and every result is marked as one.

    Only where there are tools or results can an answer's text be told for a call. Elsewhere it stays text.
    """
    if not tools and not any(turn.role == TOOL or turn.calls for turn in turns):
        return list(turns)
    functions = {tool["function"]["name"]: tool["function"] for tool in tools}
    marked = [Turn(TOOLS, as_json(tools))] if tools else []
    for turn in turns:
        if turn.role == ASSISTANT:
            marked.append(_without_foreign_nulls(_with_written_calls(turn, functions), functions))
        elif turn.role != TOOL:
            marked.append(turn)
        elif marked and (marked[-1].calls or marked[-1].role == TOOL):
            marked += _untagged_results(turn)
        else:
            raise BadRow("has a tool's result that follows no call")
    return marked


def _with_written_calls(turn: Turn, functions: Mapping[str, Any]) -> Turn:
    """Return an answer with the calls that its text holds: in Hermes' tags, or as JSON that names offered tools."""
    if turn.calls:
        return turn
    if _TAGGED_CALL.search(turn.text):
        text, calls = _split_tagged_calls(turn.text)
        return turn._replace(text=text, calls=calls)
    written = unpacked(turn.text)
    items = written if isinstance(written, list) else [written]
    if items and all(_names_one_of(item, functions) for item in items):
        return turn._replace(text="", calls=read_calls(items))
    return turn


def _names_one_of(item: Any, functions: Mapping[str, Any]) -> bool:
    if isinstance(item, dict) and isinstance(item.get("function"), dict):
        item = item["function"]
    return isinstance(item, dict) and item.keys() <= _CALL_KEYS and str(item.get("name")) in functions


def _untagged_results(turn: Turn) -> Iterator[Turn]:
    """Yield a result without Hermes' tags, or several if it has several. The template writes tags of its own."""
    tagged = _TAGGED_RESULT.findall(turn.text)
    if not tagged or _TAGGED_RESULT.sub("", turn.text).strip():
        yield turn
        return
    for text in tagged:
        yield turn._replace(text=text.strip())


# Arrow gives each object of a column the keys of all the others, with null for their values.


def without_arrow_nulls(cell: Any) -> Any:
    """Return a Parquet file's cell without the nulls in its tools' schemas and its calls' arguments."""
    if isinstance(cell, list):
        return [without_arrow_nulls(item) for item in cell]
    if not isinstance(cell, dict):
        return cell
    is_function = isinstance(cell.get("name"), str)
    return {
        key: _without_nulls(value)
        if is_function and key in (*_ARGUMENT_KEYS, *_SCHEMA_KEYS)
        else without_arrow_nulls(value)
        for key, value in cell.items()
    }


def _without_foreign_nulls(turn: Turn, functions: Mapping[str, Any]) -> Turn:
    """Leave out the null arguments that the function does not have, as in JSON that was saved from Arrow."""
    calls = []
    for call in turn.calls:
        schema = functions.get(call.name, {}).get("parameters")
        if isinstance(schema, dict) and "null" in call.arguments:
            known = schema.get("properties") or {}
            arguments = json.loads(call.arguments).items()
            kept = {name: value for name, value in arguments if value is not None or name in known}
            call = call._replace(arguments=as_json(kept))
        calls.append(call)
    return turn._replace(calls=tuple(calls))


def _without_nulls(value: Any, keep: Sequence[str] = ()) -> Any:
    if isinstance(value, list):
        return [_without_nulls(item, keep) for item in value]
    if isinstance(value, dict):
        return {key: _without_nulls(item, keep) for key, item in value.items() if item is not None or key in keep}
    return value


def as_json(value: Any) -> str:
    """Return a value as JSON, with its letters unescaped, as chat templates write it."""
    return clean(json.dumps(value, ensure_ascii=False, default=str))


def clean_id(identifier: Any) -> str:
    """Return the id of a call as one word, or "" if there is none."""
    return "" if is_empty(identifier) else "".join(clean(str(identifier)).split())
