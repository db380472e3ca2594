"""SmolLM2-135M learns to call made-up tools, and is scored on calls whose values it has never seen.

python -m benchmarks.tool_calls [SETTING=VALUE ...]

Its own template drops tool calls, so it is taught Hermes' format. Plain transformers then answers some of the held-out
prompts from the export, as a server would.
"""

import json
import random
import re
import sys
import tempfile
from pathlib import Path

import nbmem

CITIES = "Oslo Lima Cairo Dublin Quito Hanoi Perth Porto Tunis Riga Seoul Lyon Kyoto Bern Accra Delhi Leeds Turin"
HELD_OUT_CITIES = "Zagreb Denver Mombasa Malmo Havana Osaka Krakow Dakar"
NAMES = "Ada Bruno Chen Dora Emil Farah Gus Hana Ivo Jade Kofi Lena Milo Nora"
HELD_OUT_NAMES = "Oskar Priya Quinn Rosa Sami Tessa Umar Vera"
THINGS = "milk bread stamps flowers tickets candles coffee apples soap"
HELD_OUT_THINGS = "batteries lemons paint honey"
CHECKED_IN_TRANSFORMERS = 4


def tool(name: str, description: str, **types: str) -> dict:
    parameters = {"type": "object", "properties": {key: {"type": kind} for key, kind in types.items()}}
    return {"type": "function", "function": {"name": name, "description": description, "parameters": parameters}}


TOOLS = [
    tool("get_forecast", "The weather", city="string", days="integer"),
    tool("set_timer", "Starts a timer", minutes="integer"),
    tool("ask_to_buy", "Asks someone to buy something", person="string", item="string"),
]


def made_up_row(rng: random.Random, cities: list[str], names: list[str], things: list[str], minutes: range) -> dict:
    name, arguments, phrasings = rng.choice(
        [
            (
                "get_forecast",
                {"city": rng.choice(cities), "days": rng.randint(2, 9)},
                [
                    "Weather in {city} for {days} days?",
                    "Give me a {days}-day forecast for {city}.",
                    "Will it rain in {city} in the next {days} days?",
                ],
            ),
            (
                "set_timer",
                {"minutes": rng.choice(minutes)},
                [
                    "Set a timer for {minutes} minutes.",
                    "Wake me in {minutes} minutes.",
                    "{minutes} min countdown, please",
                ],
            ),
            (
                "ask_to_buy",
                {"person": rng.choice(names), "item": rng.choice(things)},
                ["Tell {person} to get {item}.", "We need {item}. Ask {person}.", "Can {person} pick up some {item}?"],
            ),
        ]
    )
    call = {"id": "call_1", "type": "function", "function": {"name": name, "arguments": json.dumps(arguments)}}
    asked = {"role": "user", "content": rng.choice(phrasings).format(**arguments)}
    return {"messages": [asked, {"role": "assistant", "content": None, "tool_calls": [call]}], "tools": TOOLS}


def write_rows(file: Path, count: int, words: list[str], minutes: range) -> list[dict]:
    rng = random.Random(file.name)
    rows: dict[str, dict] = {}
    while len(rows) < count:
        row = made_up_row(rng, *(some.split() for some in words), minutes)
        rows[row["messages"][0]["content"]] = row
    file.write_text("".join(f"{json.dumps(row)}\n" for row in rows.values()))
    return list(rows.values())


def right_in_transformers(folder: Path, rows: list[dict]) -> int:
    """Return how many of the rows' calls the export makes, read with nothing of nbmem's."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(folder)
    model = AutoModelForCausalLM.from_pretrained(folder)
    right = 0
    for row in rows:
        asked, answer = row["messages"]
        inputs = tokenizer.apply_chat_template([asked], tools=TOOLS, add_generation_prompt=True, return_tensors="pt")
        written = model.generate(**inputs, do_sample=False, max_new_tokens=64)[0, inputs["input_ids"].shape[1] :]
        calls = re.findall(r"<tool_call>(.*?)</tool_call>", tokenizer.decode(written), re.DOTALL)
        wanted = answer["tool_calls"][0]["function"]
        right += list(map(json.loads, calls)) == [wanted | {"arguments": json.loads(wanted["arguments"])}]
    return right


def main(folder: Path, settings: dict[str, str]) -> None:
    write_rows(folder / "train.jsonl", 200, [CITIES, NAMES, THINGS], range(1, 99, 2))
    held = write_rows(folder / "held.jsonl", 40, [HELD_OUT_CITIES, HELD_OUT_NAMES, HELD_OUT_THINGS], range(2, 99, 2))
    data = {"data": folder / "train.jsonl", "validation_data": folder / "held.jsonl"}
    recipe = nbmem.Recipe("smollm2-135m", **data, sample_share=0, options={"tool_format": "hermes"}, **settings)
    run = nbmem.train(recipe, folder / "run")
    scored = run.evaluate()
    print(f"\n{run.steps} steps. {scored.verdict}\nBefore: {scored.before}\nAfter: {scored.after}", flush=True)
    right = right_in_transformers(run.model, held[:CHECKED_IN_TRANSFORMERS])
    print(f"In plain transformers, the export makes {right} of the first {CHECKED_IN_TRANSFORMERS} calls rightly.")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(temporary), dict(setting.split("=") for setting in sys.argv[1:]))
