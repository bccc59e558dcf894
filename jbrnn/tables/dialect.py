"""What is known of how a file is written, before it is read."""

import dataclasses
from collections.abc import Collection, Sequence

from jbrnn.tables.messages import setting

# What Excel writes for a formula that failed, in English and in German.
_FORMULA_ERRORS = (
    *("#N/A", "#DIV/0!", "#VALUE!", "#REF!", "#NAME?", "#NUM!", "#NULL!", "#SPILL!", "#CALC!"),
    *("#NV", "#WERT!", "#BEZUG!", "#ZAHL!"),
)
MISSING = ("", "NA", "N/A", "n/a", "NaN", "nan", "?", ".", "NULL", "null", "<NA>", *_FORMULA_ERRORS)
DATE_ORDERS = ("dmy", "mdy", "ymd")
NO_SEPARATOR = "\x1f"  # For a single column: a separator that no table holds.

_SEPARATORS = {
    "tab": "\t",
    "\\t": "\t",
    "space": " ",
    "comma": ",",
    "semicolon": ";",
    "none": NO_SEPARATOR,
}


@dataclasses.dataclass(frozen=True)
class Dialect:
    """How a file is written. What is None is worked out from the file.

    Attributes:
        sep, decimal, header, skip, encoding, sheet, missing, dates: As in `jbrnn.tables.read`.
        words: Usual marks for gaps that are to stay text, as NA does for North America.
        code_page: That of the same user's other files. This one has it too, or is in Unicode.
    """

    sep: str | None = None
    decimal: str | None = None
    header: bool | None = None
    skip: int = 0
    encoding: str | None = None
    sheet: str | None = None
    missing: Sequence[str] | None = None
    dates: str | None = None
    words: Collection[str] = ()
    code_page: str | None = None

    @property
    def separator(self) -> str | None:
        """`sep` as a character."""
        return _SEPARATORS.get(self.sep or "", self.sep)

    @property
    def gaps(self) -> tuple[str, ...]:
        """All texts that mark a gap."""
        return (*(mark for mark in MISSING if mark not in self.words), *(self.missing or ()))

    def with_missing(self, marks: Sequence[str]) -> "Dialect":
        return dataclasses.replace(self, missing=[*(self.missing or ()), *marks])

    def with_code_page(self, code_page: str | None) -> "Dialect":
        return dataclasses.replace(self, code_page=code_page or self.code_page)

    def check(self) -> None:
        """Refuses a setting that no file could have."""
        if self.decimal not in (None, ".", ","):
            raise ValueError(f"{setting('decimal')} must be . or , and not {self.decimal!r}.")
        if self.dates not in (None, *DATE_ORDERS):
            raise ValueError(f"{setting('dates')} must be dmy, mdy or ymd, and not {self.dates!r}.")
        if not isinstance(self.skip, int) or self.skip < 0:
            raise ValueError(f"{setting('skip')} must be a number of lines, and not {self.skip!r}.")
        sep = self.separator
        if sep is not None and (len(sep) != 1 or sep in '"\r\n'):
            raise ValueError(
                f"{setting('sep')} must be one character, tab, space or none, not {sep!r}."
            )
        try:
            b"\0\0\0\0".decode(self.encoding or "utf-8", "ignore")
        except LookupError:
            raise ValueError(
                f"{setting('encoding')}: {self.encoding!r} is not known. Try utf-8 or cp1252."
            ) from None
