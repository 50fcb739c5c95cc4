"""Random schemas, patterns and grammars, sound and unsound, for the property test and the fuzzer."""

import json

from moray_coordinator.text.grammar import Constraint

WORDS = (
    "a",
    "b",
    "",
    "é",
    "😀",
    '"',
    "\\",
    "\n",
    "\x00",
    "\x7f",
    "/",
    " ",
    "<think>",
    "</s>",
    "<[2]>",
    "a" * 300,
)
NUMBERS = (0, 1, 2, 3, -1, 1000, 2**31, 2**63, -(2**63), 10**30, 0.1, 1e-300, 1e308)
TYPES = ("object", "array", "string", "integer", "number", "boolean", "null")
_ATOMS = (
    "a",
    "b",
    ".",
    "[a-z]",
    "[^a]",
    "\\d",
    "\\w",
    "é",
    "<think>",
    "</s>",
    "\\/",
    "(?i:a)",
    "\\p{L}",
    "",
    "(",
)
_REPEATS = ("", "", "", "*", "+", "?", "{2}", "{0,3}", "{1000}", "{2,1}", "{1,99999999}")


def pattern(rng, depth=3):
    if not depth or rng.random() < 0.3:
        return rng.choice(_ATOMS)
    members = [pattern(rng, depth - 1) for _ in range(rng.randint(1, 3))]
    return f"({rng.choice(('', '', '|')).join(members)}){rng.choice(_REPEATS)}"


def schema(rng, depth=3):
    def inner():
        return schema(rng, depth - 1)

    def some(make):
        return [make() for _ in range(rng.randint(0, 3))]

    def value():
        return rng.choice((rng.choice(WORDS), rng.choice(NUMBERS), None, True, [], {"a": [1]}))

    sizes = ("minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties")
    bounds = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf")
    keywords = {
        **dict.fromkeys((*sizes, *bounds), lambda: rng.choice(NUMBERS)),
        "enum": lambda: some(value),
        "const": value,
        "required": lambda: some(lambda: rng.choice(WORDS)),
        "pattern": lambda: pattern(rng, 2),
        "format": lambda: rng.choice(("date", "email", "uuid", "fish")),
        "$ref": lambda: rng.choice(("#", "#/$defs/a", "#/$defs/b", "#/items", "other.json", "#/%")),
        "x-guidance": lambda: {"whitespace_pattern": pattern(rng, 2), "lenient": True},
    }
    nesting = {
        **dict.fromkeys(("items", "additionalProperties", "not"), inner),
        **dict.fromkeys(("anyOf", "oneOf", "allOf", "prefixItems"), lambda: some(inner)),
        **dict.fromkeys(("properties", "$defs"), lambda: dict(some(lambda: (rng.choice(WORDS), inner())))),
        "patternProperties": lambda: {pattern(rng, 1): inner()},
    }
    made = {"type": rng.choice(TYPES)} if rng.random() < 0.8 else {}
    for _ in range(rng.randint(0, 3)):
        name, make = rng.choice(list((nesting if depth and rng.random() < 0.5 else keywords).items()))
        made[name] = value() if rng.random() < 0.05 else make()
    return made


def grammar(rng):
    is_lark = rng.random() < 0.6
    names = ("start" if is_lark else "root", "x", "y")

    def expression(depth):
        if not depth or rng.random() < 0.3:
            own = (f"/{pattern(rng, 2)}/", "<[2]>", "<[0-999999]>", "<think>", "@part_0", "%json {}")
            return rng.choice(
                (*names, json.dumps(rng.choice(WORDS)), '"a"', *(own if is_lark else ["[a-z]", "."]))
            )
        members = [expression(depth - 1) for _ in range(rng.randint(1, 3))]
        return f"({rng.choice((' ', ' | ')).join(members)}){rng.choice(_REPEATS)}"

    return "".join(f"{name}{':' if is_lark else ' ::='} {expression(2)}\n" for name in names)


def constraint(rng):
    kind = rng.choice(("json_schema", "json_schema", "regex", "choice", "grammar"))
    makers = {"json_schema": schema, "regex": pattern, "grammar": grammar}
    value = makers[kind](rng) if kind in makers else [rng.choice(WORDS) for _ in range(rng.randint(1, 3))]
    return Constraint(kind, value, kind)


def check_obeyed(constraint, text):
    """Of a complete answer, as far as jsonschema and plain equality can tell."""
    import jsonschema

    if constraint.kind == "choice":
        assert text in constraint.value, (constraint, text)
    elif constraint.kind == "json_schema":
        answer, written = json.loads(text), json.dumps(constraint.value)
        # Python's patterns and references differ from llguidance's, and its floats are not exact.
        if not any(word in written for word in ("attern", "$ref", "multipleOf")):
            checker = jsonschema.Draft202012Validator
            if checker(checker.META_SCHEMA).is_valid(constraint.value):
                assert checker(constraint.value).is_valid(answer), (constraint, text)
