"""Which character separates a text's cells.

CleverCSV chooses. It is offered no character that occurs only within numbers or phrases, since it
would split a single column there.
"""

import re

from jbrnn.tables import numerals
from jbrnn.tables.dialect import NO_SEPARATOR
from jbrnn.tables.io import heading
from jbrnn.tables.messages import setting

_QUOTED = re.compile(r'(?<![^\r\n\t;,| ])"(?:[^"]|"")*+"')
_A_QUOTED_TEXT = "quoted"
_PADDED = re.compile(r" ?([;,|]) ")
_FIRST_CELLS = re.compile(r"(?:[^\t;,| ]{0,200}[\t;,| ]?){0,40}")
_THOUSANDS = re.compile(r"(?<![\d. ])\d{1,3}(?: \d{3})+(?![\d ])")


def of(path: str, sample: str, decimal: str | None) -> str:
    """Returns the separator of a file's first lines, and refuses two that serve equally."""
    lines = _simplified(sample)
    body = lines[len(lines) // 3 :]  # Titles are left behind.
    candidates = [sep for sep in "\t;,| " if sep != decimal and _separates(sep, lines, body)]
    if not candidates and decimal == "," and _has_quoted_decimals(sample, lines):
        return ","
    if len(candidates) < 2:
        return candidates[0] if candidates else NO_SEPARATOR
    import clevercsv

    dialect = clevercsv.Detector().detect("\n".join(body), candidates, method="consistency")
    if dialect and dialect.delimiter:
        return dialect.delimiter
    if candidates[0] == "\t" or candidates[1] == " ":  # Cells hold no tabs, and often spaces.
        return candidates[0]
    choices = " or ".join(map(repr, candidates))
    raise ValueError(f"{path} could be separated by {choices}. Say which with {setting('sep')}.")


def _has_quoted_decimals(sample: str, lines: list[str]) -> bool:
    """Returns whether commas separate cells although they are the decimal mark too."""
    is_regular = all("," in line for line in lines) and not _are_commas_in_numbers(lines)
    return is_regular or bool(re.search(r'\d",|,"-?\d', sample))


def _simplified(sample: str) -> list[str]:
    """Returns the first cells of each line, without quoted text and without padding."""
    lines = re.split("[\r\n]+", _QUOTED.sub(_unquoted, sample))
    lines = [re.sub(" +", " ", line[:2000]).lstrip(" ") for line in lines if line.strip()]
    # A space beside another separator is none itself, and shows that a comma is in no number.
    lines = [_PADDED.sub(r"\1x", line).rstrip(" ") for line in lines]
    if lines and re.search("[\t;,|]", lines[0]) and not re.search(r"\d", lines[0]):
        # Under a header that has another separator, the space in 1 173 groups thousands.
        lines = [_THOUSANDS.sub("1", line) for line in lines]
    lines = [_FIRST_CELLS.match(line)[0] for line in lines]  # type: ignore[index]
    body = lines[len(lines) // 3 :]
    have_tabs = all("\t" in line for line in body)
    if have_tabs and any(re.search(r"\d \d|\t | \t", line) for line in body):
        return [re.sub(" *\t *", "\t", line) for line in lines]
    return lines


def _unquoted(quoted: re.Match[str]) -> str:
    return "1" if numerals.is_number(quoted[0][1:-1]) else _A_QUOTED_TEXT


def _separates(sep: str, lines: list[str], body: list[str]) -> bool:
    """Returns whether most lines hold this character outside their numbers and phrases."""
    if not body or heading.usual_width([(0, line.split(sep)) for line in body]) == 1:
        return False
    if sep not in lines[0] and sum(sep not in line for line in body) > max(1, len(body) / 5):
        return False
    if sep == " ":
        has_quotes = any(_A_QUOTED_TEXT in line.split(" ") for line in lines)
        return has_quotes or any(numerals.is_number(word) for line in body for word in line.split())
    if sep != "," or not _are_commas_in_numbers(body):
        return True
    # Lines such as 1,5 are two columns if every line has a comma, or a header has.
    if any(re.search(r"[\t;| ]", line) for line in body):
        return False
    return all("," in line for line in lines) or not _are_commas_in_numbers(lines)


def _are_commas_in_numbers(lines: list[str]) -> bool:
    words = (word for line in lines for word in re.split(r"[\t;| ]", line))
    return all(numerals.is_number(word) for word in words if "," in word)
