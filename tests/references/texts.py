"""Text as people send it."""

from pydoc_data.topics import topics

LONG = " ".join(topics["assignment"].split()[:900])
OTHER_LONG = " ".join(topics["exceptions"].split() + topics["import"].split()[:500])
TEXTS = [
    "hello",
    "The Quick Brown Fox doesn't jump over Mr. O'Neil's lazy dog.",
    "An utterly charming film; I'd watch it again tomorrow!",
    LONG,
    "",
    " ",
    " \t\r\n ",
    "  blanks before,   between and after \n",
    "Family 👨‍👩‍👧 night 🎉🎉 in 🇯🇵 ❤️",
    "Crème brûlée, cre\u0300me, STRASSE, Straße, İstanbul, ΟΔΟΣ",
    "Москва — столица России.",
    "東京は日本の首都です。我喜欢学习中文。한국어도 좋아요.",
    "مرحبا بالعالم שלום עולם नमस्ते दुनिया สวัสดีชาวโลก",
    "[CLS] typed [SEP] by [MASK] hand[PAD] [UNK] [cls] [mask]",
    "<s> typed </s> by <mask> hand<pad> <unk> <MASK> <extra_id_0> <|endoftext|> end",
    "\ufeffzero\u200bwidth\x00null\xa0space \ufb01ne \uff21\uff22 x\xb2 \u2581bar",
    "a" * 300,
]
PAIRS = [
    ("How many people live in Berlin?", "Berlin has 3,520,031 registered inhabitants."),
    ("short", LONG),
    (LONG, "short"),
    (LONG, OTHER_LONG),
    (OTHER_LONG, LONG),
    (LONG, LONG),
    ("", "no query"),
    ("no document", ""),
    (" blanks ", " around "),
]
