"""JSON schemas of the kinds that agents and extraction jobs send, each with a request that it suits."""

TEXT, WHOLE, NUMBER, FLAG = ({"type": name} for name in ("string", "integer", "number", "boolean"))


def record(**properties):
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


def array(items, least=0, most=4):
    return {"type": "array", "items": items, "minItems": least, "maxItems": most}


SCHEMAS = {
    "Describe a planet.": record(name=TEXT, moons=WHOLE),
    "Is the sea salty?": FLAG,
    "Pick a number.": WHOLE | {"minimum": -40, "maximum": 1234},
    "How likely is rain?": record(chance=NUMBER | {"minimum": 0, "exclusiveMaximum": 1}),
    "How many eggs are in the boxes?": record(eggs=WHOLE | {"multipleOf": 12, "minimum": 12, "maximum": 600}),
    "Was this review kind: 'It broke at once'?": {"enum": ["positive", "negative", "naïve", 3, None]},
    "List some fruits.": array(TEXT | {"minLength": 3, "maxLength": 12}, 2),
    "When is the next full moon?": record(day=TEXT | {"format": "date"}, at=TEXT | {"format": "date-time"}),
    "Make up a network card.": record(address=TEXT | {"format": "ipv4"}, id=TEXT | {"format": "uuid"}),
    "Make up a part number.": record(part=TEXT | {"pattern": r"^[A-Z]{2,3}-\d{4}$"}),
    "Where is the North Pole?": {"type": "array", "prefixItems": [NUMBER, NUMBER, TEXT], "items": False, "minItems": 3},
    "Describe a book.": record(title=TEXT, year=WHOLE, in_print=FLAG) | {"required": ["title"]},
    "What is the dog called, if anything?": record(name={"type": ["string", "null"]}),
    "Describe a shape.": {
        "anyOf": [record(kind={"const": "circle"}, radius=NUMBER), record(kind={"const": "square"}, side=NUMBER)]
    },
    "Give a count or a word.": {"oneOf": [WHOLE, TEXT | {"maxLength": 20}]},
    "Give a score.": {"allOf": [WHOLE | {"minimum": 3}, {"maximum": 17}]},
    "Describe a shop.": record(name=TEXT, address=record(street=TEXT, city=TEXT, floor=WHOLE)),
    "Write a shopping list.": record(items=array(record(item=TEXT, count=WHOLE), 1, 3)),
    "Draw a small tree of folders.": record(name=TEXT | {"maxLength": 10}, children=array({"$ref": "#"}, 0, 2)),
    "Give the two ends of a line.": record(start={"$ref": "#/$defs/point"}, end={"$ref": "#/$defs/point"})
    | {"$defs": {"point": record(x=WHOLE, y=WHOLE)}},
    "Count the animals on a farm.": {"type": "object", "additionalProperties": WHOLE, "maxProperties": 3},
    "Describe a cat in JSON.": {"type": "object"},
    "Name a city in Japan.": record(**{"名前": TEXT, 'a "quoted"\nkey': FLAG}),
    "Write a small matrix.": array(array(WHOLE | {"minimum": 0, "maximum": 9}, 2, 2), 2, 3),
    "What is 17 times 3?": record(steps=array(TEXT | {"maxLength": 60}, 1, 3), answer=WHOLE),
}
