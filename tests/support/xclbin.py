"""Writes an xclbin that has all the metadata that XRT reads, and no bitstream."""

import struct
from xml.etree.ElementTree import Element, SubElement, tostring

# The same kernels as in xrt_double/card.cpp. A buffer's bank is its index modulo 2.
KERNELS = {
    "scale_add": {"a": "void*", "b": "void*", "c": "void*", "gain": "float", "n": "unsigned int"},
    "add_in_place": {"feed": "stream<int>&", "x": "int*", "amount": "int", "n": "uint"},
    "narrow_scalars": {"out": "void*", "a": "int", "b": "uint", "c": "float", "d": "real_t", "e": "char"},
    "wide_scalars": {"out": "void*", "a": "long", "b": "uint64_t", "c": "double"},
}
SCALE_ADD = "input float32 a[n], input float32 b[n], output float32 c[n], float32 2.5, uint32 n"
METADATA, BANKS, WIRING, UNITS = 2, 6, 7, 8
_WIDE = ("long", "uint64_t", "double")


def sections(names=KERNELS, tags=(b"bank0", b"bank1")):
    project = Element("project", name="test")
    core = SubElement(SubElement(SubElement(project, "platform"), "device"), "core")
    units, wires = [], []
    for unit, name in enumerate(names):
        base = 0x10000 * (unit + 1)
        _describe(SubElement(core, "kernel", name=name), KERNELS[name], base)
        units.append(struct.pack("<IIQ64s", 1, 1, base, f"{name}:{name}_1".encode()))
        types = enumerate(KERNELS[name].values())
        wires += [struct.pack("<iii", index, unit, index % 2) for index, kind in types if "*" in kind]
    banks = [struct.pack("<BB6xQQ16s", 1, 1, 1 << 20, bank << 32, tag) for bank, tag in enumerate(tags)]
    return {
        METADATA: tostring(project),
        BANKS: struct.pack("<i4x", len(banks)) + b"".join(banks),
        WIRING: struct.pack("<i", len(wires)) + b"".join(wires),
        UNITS: struct.pack("<i4x", len(units)) + b"".join(units),
    }


def _describe(kernel, arguments, base):
    port = {"mode": "slave", "range": "0x1000", "dataWidth": "32", "portType": "addressable", "base": "0x0"}
    SubElement(kernel, "port", port, name="CONTROL")
    for index, (name, c_type) in enumerate(arguments.items()):
        qualifier = "1" if "*" in c_type else "4" if "stream" in c_type else "0"
        size = "0x8" if "*" in c_type or c_type in _WIDE else "0x4"
        place = {"offset": hex(0x10 + 12 * index), "size": size, "hostOffset": "0x0", "hostSize": size}
        identity = {"name": name, "id": str(index), "type": c_type, "addressQualifier": qualifier}
        SubElement(kernel, "arg", identity | place, port="CONTROL")
    instance = SubElement(kernel, "instance", name=kernel.get("name") + "_1")
    SubElement(instance, "addrRemap", base=hex(base), port="CONTROL")


def pack(parts):
    table, bodies = b"", b""
    start = 456 + 40 * len(parts)
    for kind, body in parts.items():
        table += struct.pack("<I16s4xQQ", kind, b"", start + len(bodies), len(body))
        bodies += body + bytes(-len(body) % 8)
    header = struct.pack(
        "<8si292xQ104x16s16xI4x", b"xclbin2\0", -1, start + len(bodies), b"test" * 4, len(parts)
    )
    return header + table + bodies


def write_xclbin(path, names=KERNELS, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(pack(sections(names, **options)))
    return path
