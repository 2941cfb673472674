"""Schemas against `jsonschema`: what a grammar lets through is valid, and what is valid gets through."""

import contextlib
import itertools
import json
import random
import re

import jsonschema
import pytest
from tokenizers import Tokenizer

from support.grammar_driver import CHOICE, REGEX, SCHEMA, Grammars
from support.sample_text import training_text
from support.schema_models import INSTANCES, MODELS
from support.tokenizer_driver import TokenizerError
from support.tokenizer_families import write_tokenizer

STRING, INTEGER, NUMBER = {"type": "string"}, {"type": "integer"}, {"type": "number"}
NO_DOUBLE_A = r"^(?!x)(?!.*aa)[a-z.@]+$"
DRAFT_7 = {"$schema": "http://json-schema.org/draft-07/schema#"}


def record(required=None, **properties):
    return {"type": "object", "properties": properties, "required": list(properties if required is None else required)}


def corpus():
    """JSON among the text, so that tokens straddle its punctuation."""
    documents = [instance.model_dump(mode="json") for instance in INSTANCES]
    layouts = [{}, {"indent": 4}, {"separators": (",", ":"), "ensure_ascii": False}]
    return [*training_text(), *[json.dumps(each, **layout) for each in documents for layout in layouts] * 20]


def start(build_dir, folder, family):
    write_tokenizer(family, folder, 2500, corpus())
    grammars = Grammars(build_dir, folder)
    yield grammars
    grammars.driver.close()


@pytest.fixture(scope="module")
def grammars(build_dir, tmp_path_factory):
    yield from start(build_dir, tmp_path_factory.mktemp("bytes"), "llama3")


@pytest.fixture(scope="module")
def fallback_grammars(build_dir, tmp_path_factory):
    yield from start(build_dir, tmp_path_factory.mktemp("fallback"), "gemma3")


@pytest.fixture(scope="module")
def odd_grammars(build_dir, tmp_path_factory):
    """Its tokens have every length, and so many have quotes that masks for those are stored too."""
    rng, folder = random.Random(0), tmp_path_factory.mktemp("odd")
    marks = ["".join(rng.choices('"\\{}[]:,!', k=rng.randint(2, 9))) for _ in range(6000)]
    write_tokenizer("llama3", folder, 5000, marks)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_tokens(["".join(rng.choices("xyz", k=n)) for n in range(2, 100)])
    tokenizer.save(str(folder / "tokenizer.json"))
    grammars = Grammars(build_dir, folder)
    yield grammars
    grammars.driver.close()


def validator(schema):
    kind = jsonschema.validators.validator_for(schema)
    return kind(schema, format_checker=kind.FORMAT_CHECKER)


def check_samples(grammars, schema, count=30):
    samples = grammars.samples(SCHEMA, schema, count)
    assert len(samples) >= count // 5
    check = validator(schema)
    for text in samples:
        check.validate(json.loads(text))
    return samples


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("tokens", ["grammars", "fallback_grammars"])
def test_pydantic_models(request, tokens, model):
    grammars, schema = request.getfixturevalue(tokens), model.model_json_schema()
    check_samples(grammars, schema)
    own = [instance for instance in INSTANCES if type(instance) is model]
    texts = [each.model_dump_json(exclude_unset=unset) for each in own for unset in (False, True)]
    texts += [json.dumps(each.model_dump(mode="json"), indent=indent) for each in own for indent in (None, 4, "\t")]
    assert grammars.accepts(SCHEMA, schema, texts) == [True] * len(texts)


# Each with documents, valid and not, on which the verdict must be that of jsonschema.
CASES = [
    (True, [None, [1, {"a": [], "b": -1.5e-7}], "", 12]),
    ({"type": ["string", "null"], "minLength": 2, "maxLength": 3}, [None, "a", "é😀", "a\n\\", "abcd", 1]),
    (STRING | {"maxLength": 0}, ["", "a"]),
    (STRING | {"minLength": 30, "maxLength": 45}, ["x" * n for n in (29, 30, 45, 46)]),
    (STRING | {"maxLength": 2**40}, ["x" * 300]),
    (STRING | {"pattern": "b+[c-z]"}, ["abbcd", "ac", "bc"]),
    (STRING | {"pattern": "^[a-z ]*@@x$", "maxLength": 9}, ["abc de@@x", "abc def@@x", "@@x"]),
    (STRING | {"pattern": "^(aaa)+$", "minLength": 4, "maxLength": 10}, ["a" * n for n in range(14)]),
    (STRING | {"pattern": '^["\\\\\n]{2}$'}, ['"\\', "\n\n", "n\n"]),
    (STRING | {"format": "email", "pattern": NO_DOUBLE_A}, ["a.b@c.de", "aa@c.de", "x@c.de", "a.de"]),
    (STRING | {"format": "cuid2", "pattern": "^[a-z]{2}$"}, ["ab", "a"]),
    (STRING | {"pattern": "^[a-z]{2,9999999}$"}, ["a", "a" * 500]),
    (STRING | {"pattern": "^.{70,90}$"}, ["x" * n for n in (69, 70, 90, 91)]),
    (STRING | {"pattern": "^a(bcd|e)f{2,}$", "maxLength": 6}, ["aeffff", "aefffff", "abcdff", "abcdfff"]),
    (STRING | {"pattern": r"^(?=.*\d)[A-Z]a{2}.{1,999999}$"}, ["Aaa1", "Aaab", "Aaa", "Aaa" + "1" * 500]),
    (STRING | {"format": "date"}, ["2000-02-29", "1900-02-29", "2023-04-31", "2023-12-31"]),
    (STRING | {"format": "ipv6"}, ["::", "::1", "1:2:3:4:5:6:7:8", "fe80::1:2", "1::2::3", "1:2:3:4:5:6:7"]),
    (STRING | {"format": "uuid4"}, ["123e4567-e89b-42d3-a456-426614174000"]),
    (STRING | {"format": "duration"}, ["P1Y3DT4H5S", "PT1M30S", "P2W"]),
    (INTEGER | {"minimum": -(2**53) + 1, "maximum": 2**63 - 1}, [0, -(2**53), 1 - 2**53, 2**63 - 1, 2**63, 0.5]),
    (NUMBER | {"exclusiveMinimum": 0, "exclusiveMaximum": 1}, [0, 1, 1.0, 0.5, 1e-30, 0.9999999999999999]),
    (NUMBER | {"minimum": 1e25}, [1e24, 1.5e26, 10**25 + 10**24]),
    (NUMBER | {"maximum": 1.7976931348623157e308, "minimum": -5e-324}, [1e300, -1e-9, 0]),
    (INTEGER | {"allOf": [{"multipleOf": 4}, {"multipleOf": 6}], "maximum": 99}, [-24, 0, 8, 18, 96, 108]),
    ({"enum": ["a", "ab", 1, 12, 1.5, None, False, [1, "x"], {"k": [None]}]}, ["ab", "b", 12, 2, True, [1], [1, "x"]]),
    ({"enum": ["a", "bcd", 5, 50], "maxLength": 2, "minimum": 10}, ["a", "bcd", 5, 50]),
    ({"const": {"b": 1, "a": []}}, [{"b": 1, "a": []}, {"b": 1}, {"b": 1, "a": [1]}]),
    ({"type": "array", "items": INTEGER, "minItems": 2, "maxItems": 5}, [[1] * n for n in range(7)]),
    ({"type": "array", "maxItems": 1, "uniqueItems": True}, [[], [[1, 2]], [1, 2]]),
    ({"type": "array", "prefixItems": [STRING, NUMBER], "items": False}, [[], ["a"], ["a", 1], [1], ["a", 1, 1]]),
    (DRAFT_7 | {"type": "array", "items": [STRING], "additionalItems": INTEGER}, [["a", 1, 2], ["a", "b"]]),
    (
        {"anyOf": [{"type": "array", "items": INTEGER, "maxItems": 2}, {"type": "array", "items": {"const": 1}}]},
        [[1, 1, 1], [1, 2], [1, 2, 1], [1, 1, 2]],
    ),
    ({"anyOf": [STRING | {"maxLength": 2}, STRING | {"pattern": "^a*$"}]}, ["ab", "aaaa", "aab"]),
    (
        {"anyOf": [record(x=STRING | {"maxLength": 1}, y=INTEGER), record(x=STRING | {"minLength": 1}, z=INTEGER)]},
        [{"x": x, key: 1} for x in ("", "a", "ab") for key in "yz"],
    ),
    (
        record(["b"], a=INTEGER, ab=INTEGER, b=INTEGER, c=False) | {"additionalProperties": STRING},
        [{"b": 1}, {"a": 1}, {"ab": 1, "b": 1, "abc": "x", "": ""}, {"b": 1, "a": "x"}, {"b": 1, "c": "x"}],
    ),
    ({"type": "object", "required": ["a"], "propertyNames": {"maxLength": 2}}, [{"a": 1, "bc": 2}, {"a": 1, "bcd": 2}]),
    (
        {"allOf": [{"type": "object", "maxProperties": 1}, {"patternProperties": {"^a": INTEGER}}]},
        [{"ab": 1}, {"ab": "x"}, {"a": 1, "ab": 1}],
    ),
    ({"type": "object", "minProperties": 1, "maxProperties": 2}, [dict.fromkeys("abc"[:n]) for n in range(4)]),
    (
        {"allOf": [record(a=INTEGER | {"minimum": 3}), record(a={"maximum": 4}, b=STRING)]},
        [{"a": a, "b": ""} for a in range(2, 6)],
    ),
    (
        {"$ref": "#/definitions/a~1b%20c", "maximum": 3, "definitions": {"a/b c": INTEGER | {"minimum": 2}}},
        [1, 2, 3, 4],
    ),
    (record([], next={"$ref": "#"}), [{}, {"next": {"next": {}}}, {"next": 1}]),
    (record([], a=record(a={"$ref": "#/properties/a"}), b={"anyOf": [{"not": {}}, STRING]}), [{"b": ""}, {"a": {}}]),
    (
        {"oneOf": [INTEGER, STRING, {"const": None, "title": "None"}, record(t={"const": 1}), record(t={"const": 2})]},
        [1],
    ),
]


@pytest.mark.parametrize(("schema", "documents"), CASES, ids=lambda value: json.dumps(value)[:50])
def test_keywords(grammars, schema, documents):
    check_samples(grammars, schema)
    expected = [validator(schema).is_valid(document) for document in documents]
    for ascii_only in (True, False):
        texts = [json.dumps(document, ensure_ascii=ascii_only) for document in documents]
        assert grammars.accepts(SCHEMA, schema, texts) == expected


SAFE_INTEGER = INTEGER | {"minimum": 1 - 2**53, "maximum": 2**53 - 1}
BEGINS_AND_ENDS = [{"pattern": "^ab.*"}, {"pattern": r".*\.c$"}]
ZODS_HOST = (
    r"^(?=.{1,253}\.?$)[a-zA-Z0-9](?:[a-zA-Z0-9-]{0,61}[a-zA-Z0-9])?"
    r"(?:\.[a-zA-Z0-9](?:[-0-9a-zA-Z]{0,61}[0-9a-zA-Z])?)*\.?$"
)
ZODS_TIME = r"^(?:[01]\d|2[0-3]):[0-5]\d(?::[0-5]\d(?:\.\d+)?)?$"
ZODS_BASE64URL = {"format": "base64url", "contentEncoding": "base64url", "pattern": "^[A-Za-z0-9_-]*$"}

# With what they admit and what not, since jsonschema checks few of these formats, or reads them in another way.
FORMATS = {
    "startsWith.endsWith": (STRING | {"format": "ends_with", "allOf": BEGINS_AND_ENDS}, ["ab.c"], ["ab", "a.c"]),
    "iso.time": (STRING | {"format": "time", "pattern": ZODS_TIME}, ["09:30", "09:30:00.5"], ["09:30:00Z"]),
    "time with a pattern": (STRING | {"format": "time", "pattern": "^0"}, ["09:30:00Z"], ["19:30:00Z", "0"]),
    "hostname": (STRING | {"format": "hostname", "pattern": ZODS_HOST}, ["a.example"], ["a..b", "-a"]),
    "base64url": (STRING | ZODS_BASE64URL, ["a-_"], ["a+"]),
    "base64url with a pattern": (STRING | {"format": "base64url", "pattern": "^a"}, ["abcd"], ["a!", "bcde"]),
    "Zod 3's base64": (STRING | {"contentEncoding": "base64"}, ["YQ==", ""], ["a", "a b!"]),
    "uuid8": (STRING | {"format": "uuid8"}, ["123e4567-e89b-82d3-a456-426614174000"], [""]),
    "int": (SAFE_INTEGER | {"format": "int64"}, [2**53 - 1], [2**53]),
    "int32": (NUMBER | {"format": "int32"}, [-(2**31), 2**31 - 1], [2**31, -1 - 2**31, 0.5]),
    "uint64": (INTEGER | {"format": "uint64", "exclusiveMinimum": 0}, [1, 2**64 - 1], [0, 2**64]),
    "double": (NUMBER | {"format": "double"}, [0.5], [""]),
}


@pytest.mark.parametrize("name", FORMATS)
def test_formats_as_zod_and_openapi_write_them(grammars, name):
    schema, good, bad = FORMATS[name]
    assert grammars.accepts(SCHEMA, schema, list(map(json.dumps, good + bad))) == [x in good for x in good + bad]


def test_ranges_of_numbers(grammars):
    rng = random.Random(0)
    values = [0, 1, 9, 10, 11, 99, 100, 1234, 0.001, 0.1, 0.15, 0.5, 0.99, 1.05, 9.5, 10.25, 99.999, 1234.5]
    values += [-value for value in values]
    for _ in range(60):
        low, high = sorted(rng.sample(values, 2))
        bounds = {rng.choice(["minimum", "exclusiveMinimum"]): low, rng.choice(["maximum", "exclusiveMaximum"]): high}
        schema = rng.choice([NUMBER, INTEGER]) | dict(rng.sample(sorted(bounds.items()), rng.choice([1, 2, 2])))
        expected = [validator(schema).is_valid(value) for value in values]
        if any(expected):
            assert grammars.accepts(SCHEMA, schema, list(map(json.dumps, values))) == expected, schema
            check_samples(grammars, schema, 10)


def random_schema(rng, depth):
    """Keywords in any combination, so that they meet through unions, intersections and references."""

    def inner():
        return {"$ref": "#"} if rng.random() < 0.1 else random_schema(rng, depth - 1)

    def some(items):
        return rng.sample(items, rng.randint(1, 3))

    keywords = {
        "type": lambda: some(["null", "boolean", "integer", "number", "string", "array", "object"]),
        "enum": lambda: some([0, 1, 2.5, -3, "", "a", "ab", "é1", True, None, [], [1, "a"], {}, {"a": 1}]),
        "pattern": lambda: rng.choice(["^a", "^[ab]*$", "^(..)*$", r"^\D+\d$", "^$|b", "^.{1,2}$"]),
        "required": lambda: some(["a", "b", "ab"]),
        "multipleOf": lambda: rng.randint(1, 3),
    }
    keywords |= dict.fromkeys(
        ["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"], lambda: rng.randint(-6, 6) / 2
    )
    counts = [side + what for side in ("min", "max") for what in ("Length", "Items", "Properties")]
    keywords |= dict.fromkeys(counts, lambda: rng.randint(0, 3))
    nested = dict.fromkeys(["items", "additionalProperties", "propertyNames"], lambda: rng.random() < 0.8 and inner())
    nested |= dict.fromkeys(["anyOf", "allOf", "oneOf", "prefixItems"], lambda: [inner(), inner()])
    nested["properties"] = lambda: {name: inner() for name in some(["a", "b", "ab"])}
    chosen = rng.sample(list(keywords.items()), rng.randint(0, 4)) + (some(list(nested.items())) if depth else [])
    return {name: make() for name, make in chosen}


@pytest.mark.parametrize("seeds", [range(150), pytest.param(range(150, 5000), marks=pytest.mark.full)])
def test_random_schemas_are_refused_or_enforced(grammars, seeds):
    n_checked = 0
    for seed in seeds:
        schema = random_schema(random.Random(seed), 1 + seed % 2)
        with contextlib.suppress(TokenizerError):
            for text in grammars.samples(SCHEMA, schema, 20, unchecked=1):
                assert validator(schema).is_valid(json.loads(text)), (seed, schema, text)
                n_checked += 1
    assert n_checked > 3 * len(seeds)


def test_optional_properties_may_each_be_left_out(grammars):
    names = ["a", "ab", "b", "é", "c"]
    subsets = [each for size in range(6) for each in itertools.combinations(names, size)]
    texts = [json.dumps(dict.fromkeys(subset, 1)) for subset in subsets]
    verdicts = grammars.accepts(SCHEMA, record(["b"], **dict.fromkeys(names, INTEGER)), texts)
    assert verdicts == ["b" in subset for subset in subsets]


def test_only_well_formed_json_passes(grammars):
    texts = ["[1,]", "[01]", "1.", "-", "+1", '{"a"}', '{"a":1,}', "[1 2]", "nul", '"\n"', '"\\x"', "[] ", " []", "[]]"]
    texts += ['"\\ud800"', '"\\udc00\\ud800"', '"\\ud800a"', "NaN", "1e400", "1" * 40]
    assert not any(grammars.accepts(SCHEMA, True, texts))
    assert all(grammars.accepts(SCHEMA, True, ['"\\u003C\\/\\uD83D\\ude00"', "-0", "12E+3", "[" * 500 + "]" * 500]))


def test_white_space_is_bounded_and_can_be_turned_off(grammars):
    texts = ["[1,2]", "[1, 2]", "[\r\n\t1 ," + " " * 40 + "2 ]", "[" + " " * 41 + "]", "[1" + "\n" * 41 + "]"]
    assert grammars.accepts(SCHEMA, True, texts) == [True, True, True, False, False]
    assert grammars.accepts(SCHEMA, True, texts, compact=1) == [True, False, False, False, False]


def test_other_properties_come_only_where_the_schema_speaks_of_them(grammars):
    texts, silent = ['{"a":1,"b":2}'], record(a=INTEGER)
    assert grammars.accepts(SCHEMA, silent, texts) == [False]
    assert grammars.accepts(SCHEMA, silent | {"additionalProperties": True}, texts) == [True]
    assert grammars.accepts(SCHEMA, silent | {"additionalProperties": True}, texts, closed=1) == [False]


def test_a_grammar_is_compiled_once(grammars):
    def address(schema):
        return grammars.driver.ask(kind=SCHEMA, value=schema)["address"]

    assert address(record(a=STRING, b=STRING)) == address(record(a=STRING, b=STRING))
    assert address(record([], a=STRING, b=STRING)) != address(record([], b=STRING, a=STRING))


PATTERNS = [
    r"a|b*|(ab){2,3}",
    r"(?:a?){3}a{,2}?-",
    r"[^a\d]\D\w\W?",
    r"[\s\S]{2}|\S\s.",
    r"[a\-1][-b]\.?{x",
    r"^a$|^b|1$",
    r"(?P<n>a|ab)(b|)\x31?\u00e9*",
    r"(?=.*1)(?!a)(?!.*bb).{1,4}",
    r"(?!^b)a?(?=b|$)[ab1]*",
    r"[é-😀]+\Z",
    r"^[ab]{1,3}$",
    r"^(?!.*1$)a-{1}(?=b).{0,1}$",
    r"^a?[ab]{1,2}$",
]


@pytest.mark.parametrize("pattern", PATTERNS)
def test_patterns_mean_what_they_do_to_python(grammars, pattern):
    texts = ["".join(each) for size in range(5) for each in itertools.product("ab1- ", repeat=size)]
    assert grammars.accepts(REGEX, pattern, texts) == [bool(re.fullmatch(pattern, text)) for text in texts]
    verdicts = grammars.accepts(SCHEMA, STRING | {"pattern": pattern}, list(map(json.dumps, texts)))
    assert verdicts == [bool(re.search(pattern, text)) for text in texts]
    samples = grammars.samples(REGEX, pattern, 40)
    assert samples and all(re.fullmatch(pattern, text, flags) for text in samples for flags in (0, re.ASCII))


def test_a_long_count_compiles_whatever_the_tokens_lengths(odd_grammars):
    texts = [json.dumps("x" * n) for n in (99, 100, 500, 501)]
    for schema in ({"pattern": "^.{100,500}$"}, {"pattern": "^.{100,}$", "maxLength": 500}):
        assert odd_grammars.accepts(SCHEMA, STRING | schema, texts) == [False, True, True, False]


@pytest.mark.parametrize("pattern", [r"[\s\S]{1,30}", r'[^"]{0,9}"[^\\]{0,9}\\.{0,9}', r'([^"]{0,3}"){3}[^"]*'])
def test_masks_of_plain_text_heed_quotes(odd_grammars, pattern):
    samples = odd_grammars.samples(REGEX, pattern, 20)
    assert samples and all(re.fullmatch(pattern, text) for text in samples)


def test_unicode_categories(grammars):
    assert grammars.accepts(REGEX, r"\p{Lu}\P{L}", ["É1", "é1", "Éa"]) == [True, False, False]


def test_choices_are_plain_text(grammars):
    choices = ["yes", "yes.*", "", "né\n😀"]
    assert set(grammars.samples(CHOICE, choices, 200)) == set(choices)


def chain(length, link):
    definitions = {str(i): link({"$ref": f"#/$defs/{i + 1}"}) for i in range(length)} | {str(length): STRING}
    return {"$ref": "#/$defs/0", "$defs": definitions}


UNSUPPORTED = [
    "if",
    "then",
    "contains",
    "dependentRequired",
    "dependencies",
    "unevaluatedProperties",
    "$dynamicRef",
    "maxLenght",
]
REFUSALS = [
    *[
        (SCHEMA, record(a={"items": {name: {}}}), f'"{name}" is not supported, at #/properties/a/items')
        for name in UNSUPPORTED
    ],
    (SCHEMA, {"not": STRING}, '"not"'),
    (SCHEMA, {"uniqueItems": True}, '"uniqueItems"'),
    (SCHEMA, {"multipleOf": 0.01}, '"multipleOf"'),
    (SCHEMA, {"minProperties": 2}, '"minProperties"'),
    (SCHEMA, {"required": ["a"], "maxProperties": 2}, '"maxProperties"'),
    (SCHEMA, record(a=STRING) | {"patternProperties": {"a": INTEGER}}, '"patternProperties"'),
    (SCHEMA, {"allOf": [{"additionalProperties": STRING}, {"patternProperties": {"a": {}}}]}, '"patternProperties"'),
    (SCHEMA, {"format": "sonnet"}, '"sonnet"'),
    (SCHEMA, {"format": "json-pointer", "pattern": "a"}, '"json-pointer"'),
    (SCHEMA, {"contentEncoding": "base32"}, '"contentEncoding" "base32"'),
    (SCHEMA, {"contentMediaType": "application/json", "contentSchema": {}}, '"contentSchema"'),
    (SCHEMA, {"allOf": [{"multipleOf": 999}, {"multipleOf": 2}]}, '"multipleOf"'),
    (SCHEMA, {"enum": [1, float(2**64 - 1)]}, "beyond 64 bits"),
    (SCHEMA, {"oneOf": [INTEGER, NUMBER]}, '"oneOf"'),
    (SCHEMA, {"oneOf": [{"const": 1}, {"const": 1.0}]}, '"oneOf"'),
    (SCHEMA, {"oneOf": [record([], t={"const": 1}), record([], t={"const": 2})]}, '"oneOf"'),
    (SCHEMA, {"$ref": "other.json"}, "other.json"),
    (SCHEMA, {"$ref": "#/$defs/missing"}, "leads nowhere"),
    (SCHEMA, {"anyOf": [STRING, {"$ref": "#"}]}, "back to itself"),
    (SCHEMA, {"$ref": "#/title", "title": "x"}, "must be an object"),
    (SCHEMA, {"type": "text"}, '"type" must be'),
    (SCHEMA, {"minLength": -1}, '"minLength" must be'),
    (SCHEMA, 5, "must be an object"),
    *[
        (SCHEMA, schema, "no output can meet it")
        for schema in (
            False,
            {"enum": []},
            record(a={"$ref": "#"}),
            INTEGER | {"minimum": 0.2, "maximum": 0.8},
            STRING | {"pattern": "^(aaa)+$", "minLength": 4, "maxLength": 5},
            {"type": "array", "minItems": 2, "maxItems": 1},
            record(a=STRING) | {"required": ["b"], "additionalProperties": False},
        )
    ],
    (SCHEMA, chain(200, lambda next: next), "nested more than"),
    (REGEX, "", "only an empty output"),
    (REGEX, "a^b", "no output"),
    *[(REGEX, pattern, "the pattern") for pattern in ("(a", "a)", "[a", "a**", "*", "a{2,1}", "[b-a]", "\\", "\\xg")],
    (REGEX, r"(a)\1", "backreference"),
    (REGEX, r"\bword", "word boundary"),
    (REGEX, "(?<=a)b", "lookbehind"),
    (REGEX, "(?i)a", "flags"),
    (REGEX, "((?!ab).)*", "lookahead under"),
    (REGEX, "(" * 100 + ")" * 100, "nested"),
    (REGEX, 5, "must be a string"),
    (CHOICE, [], "array of strings"),
    (CHOICE, ["a", 1], "array of strings"),
]
TOO_COMPLEX = [
    (REGEX, "[ab]*a[ab]{40}"),
    (REGEX, "((a{1000}){1000}){1000}"),
    (REGEX, "((){99999}){99999}"),
    (SCHEMA, STRING | {"minLength": 10**8}),
    (SCHEMA, {"type": "array", "minItems": 10**9}),
    (SCHEMA, {"allOf": [{"anyOf": [{"minimum": i}, {"maximum": i}]} for i in range(20)]}),
]


@pytest.mark.parametrize(("kind", "value", "cause"), REFUSALS, ids=lambda value: json.dumps(value)[:50])
def test_refusals_name_their_cause(grammars, kind, value, cause):
    with pytest.raises(TokenizerError) as refusal:
        grammars.samples(kind, value, 0)
    assert cause in str(refusal.value) and refusal.value.status != "other"


@pytest.mark.parametrize(("kind", "value"), TOO_COMPLEX, ids=lambda value: json.dumps(value)[:50])
def test_what_would_take_too_long_is_refused(grammars, kind, value):
    with pytest.raises(TokenizerError, match="too complex"):
        grammars.samples(kind, value, 0)


def test_definitions_that_double_at_each_level_stay_small(grammars):
    schema = chain(60, lambda next: record([], a=next, b=dict(next)))
    assert grammars.accepts(SCHEMA, schema, ['{"a":{"b":{}},"b":{}}', '{"a":1}']) == [True, False]
