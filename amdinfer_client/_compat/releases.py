"""Which of amdinfer's releases to follow where they disagree and no argument tells them apart."""

from __future__ import annotations

import os

from amdinfer_client._errors import InvalidArgumentError

RELEASE_VARIABLE = "AMDINFER_API_VERSION"
RELEASES = ("0.3", "0.4")


def chosen_release() -> str:
    release = os.environ.get(RELEASE_VARIABLE, "").strip() or RELEASES[0]
    if release.removesuffix(".0") not in RELEASES:
        raise InvalidArgumentError(f"{RELEASE_VARIABLE} is {release!r}; set it to {' or '.join(RELEASES)}")
    return release.removesuffix(".0")


def follows_0_4() -> bool:
    return chosen_release() == "0.4"
