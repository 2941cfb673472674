"""Our Jinja against jinja2 as transformers sets it up. Set PAGED_TEST_PROGRAMS for a longer search."""

import os
import random
import re
from contextlib import closing
from pathlib import Path

import pytest
from transformers.utils.chat_template_utils import _compile_jinja_template

from support.template_driver import TemplateDriver

N_PROGRAMS = int(os.environ.get("PAGED_TEST_PROGRAMS", "2000"))
VARIABLES = {
    "s": " Héllo, wörld ",
    "i": 42,
    "n": None,
    "l": [3, 1, 2],
    "d": {"a": 1, "B": 2.5, "c": [None]},
    "people": [
        {"name": "ada", "age": 36, "pet": {"kind": "cat"}},
        {"name": "Éva", "age": 20},
        {"name": "Bao", "age": 36},
    ],
}

# A grammar whose productions are parted by ";;". <T> stands for any of T, and <T0> for one that ends at once.
GRAMMAR = {
    "str0": r"""s ;; '' ;; 'a' ;; ' ' ;; ',' ;; 'l' ;; 'aXa b,a' ;; '\n a\r\n\tb\n\n' ;; 'ß ΑΣ ǆ' ;; '日😀\u3000'
        ;; '-12' ;; '<"\'&>' ;; '²'""",
    "int0": "i ;; 0 ;; 1 ;; 2 ;; 3 ;; 7 ;; 12 ;; (-1) ;; (-2) ;; (-9) ;; true",
    "num0": "0.0 ;; 0.1 ;; 2.5 ;; (-1.5) ;; 1e-7 ;; 1234.5678 ;; <int0>",
    "bool0": "true ;; false",
    "ints0": "l ;; [] ;; [2, 2, 0]",
    "strs0": "['b', 'A', 'a', ''] ;; []",
    "dict0": "d ;; {} ;; people[0]",
    "any0": "n ;; missing ;; <str0> ;; <num0> ;; <ints0> ;; <dict0> ;; (1, 'a')",
    "bound0": " ;; <int0> ;; <int0>",
    "str": """(<str> + <str>) ;; (<any> ~ <any>) ;; (<str> * <int0>) ;; <str>[<bound0>:<bound0>]
        ;; <str>[<bound0>:<bound0>:<bound0>] ;; (<any> | string) ;; (<any> | trim) ;; (<str> | trim(<str>))
        ;; (<any> | upper) ;; (<any> | lower) ;; (<any> | title) ;; (<any> | capitalize)
        ;; (<any> | center(<int0>)) ;; (<any> | replace(<str>, <any>, <int0>)) ;; (<str> | reverse)
        ;; (<str> | indent(<int0>, <bool>, <bool>)) ;; (<any> | tojson)
        ;; (<any> | tojson(<bool>, <int0>, sort_keys=<bool>)) ;; (<any> | safe) ;; (<any> | e)
        ;; (<strs> | join(<str>)) ;; (<ints> | join) ;; (<str> | urlencode)
        ;; (<str> | truncate(<int0>, <bool>, '.', 1)) ;; <str>.strip() ;; <str>.lstrip(<str>)
        ;; <str>.rstrip(<str>) ;; <str>.title() ;; <str>.swapcase() ;; <str>.casefold()
        ;; <str>.replace(<str>, <str>) ;; <str>.join(<strs>) ;; <str>.removeprefix(<str>)
        ;; <str>.removesuffix(<str>) ;; <str>.zfill(<int0>) ;; <str>.rjust(<int0>, 'é') ;; <str>.ljust(<int0>)
        ;; <str>.expandtabs(<int0>) ;; ('%s|%6.2r' % (<any>, <any>)) ;; ('%+07.2f %g' % (<num>, <num>))
        ;; ('%-4d|%#x' % (<num>, <int>)) ;; '{}{!r:^9}'.format(<any>, <any>)
        ;; '{:09,.2f}{: e}{:4}'.format(<num>, <num>, <num>)""",
    "int": """(<int> + <int>) ;; (<int> - <int>) ;; (<int> * <int>) ;; (<int> // <int>) ;; (<int> % <int>)
        ;; (-<int>) ;; (<int> | abs) ;; (<any> | length) ;; (<any> | int) ;; (<str> | wordcount) ;; (<ints> | sum)
        ;; <str>.find(<str>) ;; <str>.index(<str>) ;; <str>.rfind(<str>, <int0>, <int0>)
        ;; <str>.count(<str>, <int0>) ;; <ints>.count(<num>) ;; <ints>.index(<int>)""",
    "num": """<int> ;; (<num> + <num>) ;; (<num> * <num>) ;; (<num> / <num>) ;; (<num> // <num>)
        ;; (<num> % <num>) ;; ((<num> | abs) ** 2) ;; (<any> | float) ;; (<num> | round(<int0>))
        ;; (<num> | round(1, 'floor'))""",
    "bool": """(<any> == <any>) ;; (<any> != <any>) ;; (<any> < <any>) ;; (<num> <= <num> < <num>)
        ;; (<str> >= <str>) ;; (<ints> > <ints>) ;; (<any> in <any>) ;; (<str> not in <str>) ;; (not <any>)
        ;; (<any> is <test0>) ;; (<any> is not <test0>) ;; (<num> is odd) ;; <str>.startswith(<str>)
        ;; <str>.endswith((<str>, <str>), <int0>, <int0>) ;; <str>.<class0>()""",
    "test0": """defined ;; none ;; string ;; number ;; integer ;; float ;; boolean ;; true ;; mapping ;; sequence
        ;; iterable ;; lower ;; upper ;; escaped ;; callable""",
    "class0": """isalpha ;; isdigit ;; isdecimal ;; isalnum ;; isspace ;; islower ;; istitle ;; isprintable
        ;; isascii""",
    "ints": """[<int>, <int>] ;; (<ints> + <ints>) ;; (<ints> * <int0>) ;; <ints>[<bound0>:<bound0>:<bound0>]
        ;; (<ints> | sort(<bool>)) ;; (range(<int0>, <int0>, <int0>) | list)
        ;; (<ints> | reject('lt', <num>) | list) ;; (<ints> | unique | list) ;; (<strs> | map('length') | list)
        ;; (<ints> | reverse | list)""",
    "strs": """[<str>, <str>] ;; <str>.split() ;; <str>.split(<str>) ;; <str>.split(none, <int0>)
        ;; <str>.rsplit(none, <int0>) ;; <str>.rsplit(<str>, <int0>) ;; <str>.splitlines(<bool>) ;; (<str> | list)
        ;; (<strs> | sort(<bool>, <bool>)) ;; (<strs> | unique(<bool>) | list) ;; (<strs> | select | list)
        ;; (<dict> | list)""",
    "dict": "{<str>: <any>, <str>: <any>} ;; dict(<dict>, a=<any>)",
    "any": """<str> ;; <str> ;; <num> ;; <bool> ;; <ints> ;; <strs> ;; <dict> ;; <any0> ;; (<any> or <any>)
        ;; (<any> and <any>) ;; (<any> if <any> else <any>) ;; (<any> if <any>) ;; <any>[<int>] ;; <any>.a
        ;; <dict>[<any>] ;; <dict>.get(<any>, <any>) ;; (<any> + <any>) ;; (<any> | first) ;; (<any> | last)
        ;; (<any> | list) ;; (<strs> | max) ;; (<ints> | min) ;; (<any> | default(<any>, <bool>))
        ;; (<dict> | dictsort) ;; (<dict> | items | list) ;; <str>.partition(<str>) ;; <str>.rpartition(<str>)
        ;; (<ints> | batch(2, <any0>) | list) ;; (<ints> | slice(3, <any0>) | list)""",
    # Statements, with every way to control white space.
    "gap0": r" ;; x ;; \s ;; \n ;; \n\s\s ;; \s\n\n ;; y\s",
    "sign0": " ;;  ;; - ;; +",
    "name0": "i ;; s",
    "{%0": "<gap0>{%<sign0>",
    "%}0": "<sign0>%}<gap0>",
    "body0": "<gap0>{{<sign0> <name0> }}<gap0> ;; {{ ns.x -}}<gap0> ;; <gap0>{#<sign0> c <sign0>#}<gap0>",
    "body": """<body><body> ;; <body><body><body> ;; <{%0> set <name0> = <name0> ~ <any0> <%}0>
        ;; <{%0> set ns.x = (ns.x ~ <name0>)[-40:] <%}0>
        ;; <{%0> if <any0> <%}0><body><{%0> else <%}0><body><{%0> endif <%}0>
        ;; <{%0> for <name0> in <ints0> <%}0><body>{{ loop.last }}<{%0> else <%}0><body><{%0> endfor <%}0>
        ;; {% for k in l if k != ns.x | length % 4 %}<body>{% if k == <int0> %}{% break %}{% endif %}<body>{% endfor %}
        ;; <{%0> set ns.x <%}0><body><{%0> endset <%}0> ;; <{%0> filter upper <%}0><body><{%0> endfilter <%}0>
        ;; {% macro f(<name0>=1) %}<body>{% endmacro %}{{ f() }}{{ f(ns.x) }}
        ;; {% with <name0> = <name0> %}<body>{% endwith %}""",
}
PRODUCTIONS = {name: [rule.strip() for rule in rules.split(";;")] for name, rules in GRAMMAR.items()}
SYMBOL = re.compile("<(" + "|".join(map(re.escape, GRAMMAR)) + ")>")


def generate(rng, symbol, depth):
    if not symbol.endswith("0") and (depth <= 0 or rng.random() < 0.15):
        symbol += "0"
    rule = rng.choice(PRODUCTIONS[symbol])
    if symbol == "gap0":
        return rule.replace(r"\s", " ").replace(r"\n", "\n")
    return SYMBOL.sub(lambda match: generate(rng, match[1], depth - 1), rule)


@pytest.fixture(scope="module")
def ours(build_dir):
    with closing(TemplateDriver(build_dir)) as driver:
        yield driver


def reference(source):
    """None if jinja2 refuses."""
    try:
        return _compile_jinja_template(source).render(VARIABLES)
    except Exception:
        return None


def differences(ours, sources):
    results = ((source, ours.ask(template=source, variables=VARIABLES), reference(source)) for source in sources)
    return [f"{source!r}: {got} != {want!r}" for source, got, want in results if got.get("text") != want]


@pytest.mark.filterwarnings("ignore:.*invalid escape sequence")
def test_table_of_cases(ours):
    lines = Path(__file__).with_name("jinja_cases.txt").read_text().split("\n")
    cases = [line.replace("⏎", "\n").replace("␍", "\r") for line in lines if line and not line.startswith("# ")]
    assert [case for case in cases if (reference(case.removeprefix("! ")) is None) != case.startswith("! ")] == []
    found = differences(ours, [case.removeprefix("! ") for case in cases])
    assert not found, "\n".join(found)


@pytest.mark.parametrize(
    ("frame", "symbol", "share"), [("{{ [%s] }}", "any", 1), ("{%% set ns = namespace(x=i ~ s) %%}%s", "body", 0.2)]
)
def test_generated_programs(ours, frame, symbol, share):
    rng = random.Random(0)
    sources = [frame % generate(rng, symbol, rng.randint(2, 4)) for _ in range(int(N_PROGRAMS * share))]
    assert sum(reference(source) is not None for source in sources[:100]) > 70
    found = sorted(differences(ours, sources), key=len)
    assert not found, f"{len(found)} differ:\n" + "\n".join(found[:30])


def test_cases_of_all_letters(ours):
    """Through Latin, Greek, Cyrillic and Armenian, whose rules have not changed in years."""
    facts = "{{ [c, c.upper(), c.lower(), c.title(), c.casefold(), c.isalpha(), c.isspace()] }}"
    blocks = ["".join(f"\\u{code:04x}" for code in range(start, start + 8)) for start in range(0, 0x590, 8)]
    found = differences(ours, ["{% for c in '" + block + "' %}" + facts + "{% endfor %}" for block in blocks])
    assert not found, "\n".join(found)
