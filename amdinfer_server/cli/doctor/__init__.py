"""The checks of `amdinfer doctor`."""

from dataclasses import dataclass

OK, NOTE, NO, FAIL = "ok", "note", "no", "fail"
"""NO is a transport that cannot be used, which leaves the others. FAIL stops work."""


@dataclass(frozen=True)
class Finding:
    subject: str
    status: str
    detail: str
    fix: str = ""
