"""Seeded text for training and testing tokenizers."""

import random
from collections.abc import Sequence

PROSE = """The scheduler doesn't wait: it's queued step N+1 while they're still reading, and we've 4,096 pages (of 64).
I'll say that I'M SURE HE'D AGREE, at 3.14159 o'clock on 2024-05-06, for $1234567.89 or 50% off!!! Is it? Yes... no.
def main(argv):\n    for i in range(10):\n\t\tprint(f"{i:>3}", x[i] == y_2)  # camelCaseName HTTPServer\r\n\r\n
<div class="a"> </div> https://example.com/a/b?c=d&e=f user@example.com /usr/local/bin
Größere Straßen führen über die Brücke. L'été à Noël, ça coûte très cher. El niño está aquí. İstanbul'da ırmak.
Быстрая лиса прыгает через собаку. ΟΔΥΣΣΕΥΣ και η θάλασσα. مرحبا بالعالم ١٢٣ שָׁלוֹם עולם नमस्ते दुनिया สวัสดีครับ
今天天气很好，我们去公园散步。日本語のテキストとカタカナー、です。안녕하세요 세계 Tiếng Việt rất đẹp 🙂 👍🏽 🎉"""

SPACES: list[str] = [
    *" \t\n\r\v\f\x1c\x85\xa0\u1680\u180e\u2003\u2028\u2029\u202f\u3000\u200b\ufeff",
    "  ",
    "    ",
    "\n\n",
    " \n",
]
ODDITIES: list[str] = [
    *"\0\x01\x7f\xad\ufffd\uffff\U0010ffff\ue000▁ĠĊ_'\"\\²½Ⅷ①ⓐ٣ſKẞǅﬁﷺ㍿Ａｶﾞ\u212b\u2126\u0958\u0344\u0f73𝒜𠀀",
    *"\u0301\u0323\u0308\u0327\u0345\u05b0\u093c\u3099\u200c\u200d\ufe0f\u1100\u1161\u11a8\u11a7가",
    *[
        "e\u0301",
        "a\u0301\u0323",
        "가\u11a7",
        "👨‍👩‍👧‍👦",
        "🇫🇷",
        "▁▁",
        "<0x41>",
        "'S",
        "'ſ",
        "'Ll",
        "0000000",
        "<|",
        "|>",
    ],
]
# Long-settled blocks. The libraries on the two sides know different versions of Unicode.
BLOCKS = [(0x20, 0x7E), (0xA0, 0x52F), (0x900, 0x97F), (0x1E00, 0x20BF), (0x3000, 0x30FF), (0xAC00, 0xD7A3)]


def hard_text(rng: random.Random, extras: Sequence[str] = (), max_parts: int = 14) -> str:
    """Prose, white space, odd characters, runs and `extras` (added tokens, say), whole and cut, thrown together."""

    def part() -> str:
        kind = rng.randrange(9)
        if kind < 2:
            start = rng.randrange(len(PROSE))
            return PROSE[start : start + rng.randrange(1, 40)]
        if kind < 4:
            return rng.choice(SPACES) if kind == 2 else " "
        if kind == 4:
            return chr(rng.randint(*rng.choice(BLOCKS)))
        if kind == 5:
            return rng.choice("ae1 \n.=天") * rng.randrange(2, 40)
        if kind == 6 or not extras:
            return rng.choice(ODDITIES)
        extra = rng.choice(extras)
        return extra if rng.random() < 0.8 else extra[:-1]

    return "".join(part() for _ in range(rng.randrange(max_parts)))


def training_text() -> list[str]:
    rng = random.Random(0)
    return PROSE.splitlines(keepends=True) * 8 + [hard_text(rng) for _ in range(150)]
