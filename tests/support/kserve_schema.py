"""KServe's schema, as its Python SDK publishes it."""

import ast
import re
import sys
from functools import cache

from tests.support.programs import installed_once, output_of

_KSERVE = "kserve==0.21.0"
_SCALARS = {"str": str, "int": int, "bool": bool, "float": float, "object": object}


def kserve_faults(value, kind, where=""):
    """Where `value` departs from the SDK's class `kind`. Kubernetes' own types are left to the API server."""
    if container := re.fullmatch(r"list\[(.+)]|dict\(str, (.+)\)", kind):
        if not isinstance(value, list if container[1] else dict):
            return [f"{where} is not a {kind}"]
        entries = enumerate(value) if container[1] else value.items()
        item_kind = container[1] or container[2]
        return [fault for key, item in entries for fault in kserve_faults(item, item_kind, f"{where}.{key}")]
    if kind in _SCALARS:
        return [] if isinstance(value, _SCALARS[kind]) else [f"{where} is not a {kind}"]
    if not re.match("V1(alpha|beta)", kind):
        return []
    fields, required = _kserve_class(kind)
    faults = [f"{where}.{name} is missing" for name in required - set(value)]
    for name, item in value.items():
        place = f"{where}.{name}"
        faults += kserve_faults(item, fields[name], place) if name in fields else [f"{place} is unknown"]
    return faults


@cache
def _kserve_class(kind):
    """Read, not imported: the SDK brings a whole model server's dependencies."""

    def install(folder):
        uv = [sys.executable, "-m", "uv", "pip", "install", "--python", sys.executable]
        output_of(*uv, "--no-deps", "--python-version=3.11", "--target", folder, _KSERVE)

    models = installed_once(_KSERVE.replace("==", "-"), install) / "kserve/models"
    (source,) = [
        file.read_text() for file in models.glob("*.py") if file.stem.replace("_", "") == kind.lower()
    ]
    types, names = (
        ast.literal_eval(re.search(rf"{table} = ({{.*?}})", source, re.DOTALL)[1])
        for table in ("openapi_types", "attribute_map")
    )
    required = re.findall(r"Invalid value for `(\w+)`, must not be `None`", source)
    return {names[name]: type_ for name, type_ in types.items()}, {names[name] for name in required}
