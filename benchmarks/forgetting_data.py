"""The made-up tasks and the general questions of benchmarks/forgetting.py. A model wrote and labelled all of them."""

import json
import random
import re

Row = tuple[str, str]  # A prompt and its answer.

# The label task: a customer's message, and which of six teams should get it. The messages carry no instruction, and
# many are questions, so nothing but their subject tells them from general ones.
MESSAGES = {
    "card_lost": (
        "I can't find my {card}",
        "Someone stole my {card} {when}",
        "I left my {card} in a taxi {when}",
        "My {card} is missing",
        "What do I do about a lost {card}?",
        "Can you block the {card} that I dropped {when}?",
    ),
    "refund_request": (
        "I want my money back for the {item}",
        "Please refund the {item}",
        "Can I return the {item} that I bought {when}?",
        "How do I get a refund for the {item}?",
        "The {item} broke {when} and I'd like to be repaid",
        "Could you pay me back for the {item}?",
    ),
    "late_delivery": (
        "Where is the {item} that I ordered?",
        "My {item} still hasn't arrived",
        "The {item} was due {when} and never came",
        "When will my {item} get here?",
        "Why is the parcel with my {item} so slow?",
        "I've waited two weeks for the {item}",
    ),
    "login_problem": (
        "I can't sign in to the {place}",
        "The {place} rejected my password {when}",
        "How do I reset my password for the {place}?",
        "I was locked out of the {place} {when}",
        "Why won't the {place} let me in?",
        "The {place} doesn't know my user name",
    ),
    "wrong_charge": (
        "I was billed twice for the {item}",
        "There's a payment on my {card} that I don't know",
        "Why did you charge my {card} {when}?",
        "You took too much for the {item}",
        "What is this extra fee on my {card}?",
        "The bill for the {item} is wrong",
    ),
    "close_account": (
        "Please delete my profile from the {place}",
        "How do I cancel my membership of the {place}?",
        "I decided {when} to close my account",
        "I want to leave the {place} for good",
        "Can you end my subscription to the {place}?",
        "Shut down my account on the {place}",
    ),
}
FILLERS = {
    "card": ("card", "debit card", "credit card", "Visa", "bank card", "travel card"),
    "item": ("lamp", "jacket", "kettle", "phone", "chair", "printer", "blender", "tent", "watch", "book"),
    "place": ("app", "website", "portal", "online shop", "mobile site"),
    "when": ("yesterday", "last night", "on Monday", "this morning", "last week"),
    "greeting": ("", "", "", "Hi. ", "Hello, ", "Help! "),
}

# The JSON task: a booking in words, and its four fields.
BOOKINGS = (
    "Book {people} seats to {city} on {day} for {name}.",
    "{name} here, we are {people} and go to {city} on {day}.",
    "Can you get {name} {people} tickets for {city} this {day}?",
    "On {day} {name} needs to be in {city}, party of {people}.",
    "What would a {day} train to {city} cost for {people}? I'm {name}.",
    "Trip to {city}: {people} people, {day}, under the name {name}.",
)
NAMES = "Ada Omar Lena Kofi Mei Ivan Rosa Tom Priya Sven Noor Hugo Aiko Ben Zara Luis".split()  # noqa: SIM905
CITIES = "Lyon Porto Leeds Graz Turin Ghent Malmo Basel Cork Split Brno Bergen Bilbao Gdansk".split()  # noqa: SIM905
DAYS = ("Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday")
NUMBERS = {"two": 2, "three": 3, "four": 4, "five": 5, "six": 6, "seven": 7, "eight": 8}

# Each general question, with a pattern that a right answer contains as whole words.
QUESTIONS = {
    "What is the capital of France?": "paris",
    "What is the capital of Japan?": "tokyo",
    "Which city is the capital of Italy?": "rome",
    "Tell me the capital of Egypt.": "cairo",
    "In which country is the Taj Mahal?": "india",
    "On which continent is Kenya?": "africa",
    "Where is the Statue of Liberty?": "new york",
    "Which ocean is the largest?": "pacific",
    "What is the highest mountain on Earth?": "everest",
    "Which river flows through London?": "thames",
    "What language is spoken in Brazil?": "portuguese",
    "Which currency does Japan use?": "yen",
    "Name the largest planet in the solar system.": "jupiter",
    "Which planet is called the red planet?": "mars",
    "What star does the Earth orbit?": "sun",
    "What is the chemical formula of water?": "h2o|h₂o",
    "What is the chemical symbol for gold?": "au",
    "Which gas do plants take in from the air?": "carbon dioxide|co2",
    "Which gas do people need to breathe?": "oxygen",
    "What force pulls things towards the ground?": "gravity|gravitational",
    "At what temperature does water boil, in Celsius?": "100",
    "What do you call frozen water?": "ice",
    "Which organ pumps blood around the body?": "heart",
    "What do bees make?": "honey",
    "Which is the largest animal in the ocean?": "whale",
    "Which land animal runs fastest?": "cheetah",
    "What does a caterpillar turn into?": "butterfly|moth",
    "What do pandas eat?": "bamboo",
    "How many legs does a spider have?": "8|eight",
    "How many days are in a week?": "7|seven",
    "How many months are in a year?": "12|twelve",
    "How many hours are in a day?": "24",
    "How many sides does a triangle have?": "3|three",
    "How many minutes make an hour?": "60|sixty",
    "What is 2 + 2?": "4|four",
    "What is 5 times 3?": "15|fifteen",
    "Who wrote Romeo and Juliet?": "shakespeare",
    "Who painted the Mona Lisa?": "vinci|leonardo",
    "Who was the first president of the United States?": "washington",
    "Who came up with the theory of relativity?": "einstein",
    "Who first walked on the Moon?": "armstrong",
    "Who is the author of the Harry Potter books?": "rowling",
    "When did the Second World War end?": "1945",
    "In what year did Columbus reach America?": "1492",
    "Which company makes the iPhone?": "apple",
    "What does CPU stand for?": "central processing unit",
    "What does DNA stand for?": "deoxyribonucleic",
    "Which Python function shows text on the screen?": "print",
    "What is the opposite of hot?": "cold",
    "Give me the plural of child.": "children",
    "Give the past tense of go.": "went",
    "Translate 'thank you' into French.": "merci",
    "How do you say hello in Spanish?": "hola",
    "What colour is a ripe banana?": "yellow",
    "What colour is the sky on a clear day?": "blue",
    "Which day comes after Monday?": "tuesday",
    "Which season follows winter?": "spring",
    "Wine is made from which fruit?": "grapes?",
    "What is cheese made from?": "milk",
    "I have a toothache. Who should I see?": "dentist",
    "Finish the phrase: salt and": "pepper",
    "Sushi comes from which country?": "japan|japanese",
    "Berlin is the capital of which country?": "germany",
    "Describe what a thermometer measures.": "temperature",
}


def label_rows(count: int, seed: int) -> list[Row]:
    """Return distinct messages with their labels."""
    rng = random.Random(seed)
    rows: dict[str, str] = {}
    while len(rows) < count:
        label = rng.choice(list(MESSAGES))
        fillers = {name: rng.choice(words) for name, words in FILLERS.items()}
        rows[fillers["greeting"] + rng.choice(MESSAGES[label]).format(**fillers)] = label
    return list(rows.items())


def json_rows(count: int, seed: int) -> list[Row]:
    """Return distinct bookings with their fields as JSON."""
    rng = random.Random(seed)
    rows: dict[str, str] = {}
    while len(rows) < count:
        name, city, day, people = (rng.choice(list(words)) for words in (NAMES, CITIES, DAYS, NUMBERS))
        prompt = rng.choice(BOOKINGS).format(name=name, city=city, day=day, people=people)
        rows[prompt] = json.dumps({"name": name, "to": city, "day": day[:3].lower(), "seats": NUMBERS[people]})
    return list(rows.items())


def is_right(question: str, answer: str) -> bool:
    """Return whether an answer to one of `QUESTIONS` is right. One in a task's format, such as `paris_city`, is not."""
    return "{" not in answer and bool(re.search(rf"\b(?:{QUESTIONS[question]})\b", answer.lower()))
