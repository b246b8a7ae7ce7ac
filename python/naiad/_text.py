"""Files that people write or edit."""

import codecs
import sys
from pathlib import Path


def read_text(path: Path) -> str:
    """Reads UTF-8, or the UTF-16 that PowerShell's `>` writes. `-` is the standard input."""
    data = sys.stdin.buffer.read() if str(path) == "-" else path.read_bytes()
    is_wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        return data.decode("utf-16" if is_wide else "utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"{path}: expected UTF-8 text: {error}") from error
