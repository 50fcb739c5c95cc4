"""Texts on which tokenizers tend to differ."""

AWKWARD_TEXTS = [
    "The quick brown fox jumps over the lazy dog.",
    "Crème brûlée, naïve façade, Ångström, São Paulo; e\u0301 and ü\u0304",
    "海鰻は夜に狩りをします。你好，世界！ 안녕하세요",
    "Привет, мир! مرحبا بالعالم नमस्ते दुनिया สวัสดี",
    "😀 👩\u200d👩\u200d👧\u200d👦🇫🇷 ❤\ufe0f👍🏽!",
    "1 22 333 4444 55555 1234567890 3.14159 1,000,000 x2y ½ ٣٤٥ ②",
    "a  b   c    d        e                 f   1   ",
    "   leading\ttab\t\ttabs \n\n\n  indented\r\n\r\nend \u00a0 \u3000x\n",
    "I'm sure he's, SHE'LL, they'RE, we've, don't, 'd ''s",
    "def f(x):\n    return {'a/b': x**2}  # ==> CamelCaseWord HTTPServer\n",
    "<|im_start|>user\nHi <|im_end|> there<|im_end|>\n<|im_end",
    " ",
]
