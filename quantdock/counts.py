"""Numbers of tokens, as people write them."""

import re


def parse_count(text: str, thousand: int = 1000) -> int:
    """Such as 4096, 32,768, 0.5k or 4M. In a length, a ``thousand`` is 1,024."""
    plain = re.sub(r"(?<=\d)[,_](?=\d{3}(\D|$))", "", text.strip().lower())
    if not (found := re.fullmatch(r"(\d{1,12}(?:\.\d+(?=\s*[km]))?)\s*([km]?)", plain)):
        raise ValueError("should be a number of tokens, such as 4096, 500k or 4M")
    return round(float(found[1]) * {"": 1, "k": thousand, "m": thousand**2}[found[2]])
