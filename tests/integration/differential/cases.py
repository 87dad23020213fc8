"""How many generated inputs to try, and the ways in which editors save a file."""

import os

# KMSPLUGIN_TEST_SCALE=10 tries ten times as many, from the same seeds on.
SCALE = int(os.environ.get("KMSPLUGIN_TEST_SCALE", "1"))

UTF_8 = {
    "CRLF": lambda text: text.replace("\n", "\r\n").encode(),
    "byte-order mark": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
}
WINDOWS = UTF_8 | {"UTF-16": lambda text: text.replace("\n", "\r\n").encode("utf-16")}
