"""Every match on the wording of Triton, gRPC and proxies, for what they give no code.

Use `says` on an error, and `match` on text. A pattern for an error spans a whole sentence from the start of
the message, so that a model's own words cannot choose the error's class.
"""

import re


def _starts(*sentences: str, before: str = "") -> re.Pattern[str]:
    return re.compile(f"{before}(?:{'|'.join(sentences)})", re.DOTALL)


def _anywhere(*phrases: str) -> re.Pattern[str]:
    return _starts(*phrases, before=".*?")


def says(error: BaseException, sentence: re.Pattern[str]) -> bool:
    """Whether `error` is that answer of Triton's. Never true of what one of our workers wrote."""
    return bool(sentence.match(getattr(error, "_tritons_words", "")))


_ID = r"(?:\[request id: .*?\] )?"
_IN_A_STEP = rf"(?:in ensemble '[^']*', )*{_ID}"
_IN_A_BACKEND = rf"{_IN_A_STEP}(?:Failed to process the request\(s\) for model instance '[^']*', message: )?"

# Triton's answers to any call.
UNKNOWN_MODEL = _starts(r"Request for unknown model ?: ", r"Not Found\Z")
NOT_SERVING = _starts(
    r"Server (?:not ready|exiting)\Z",
    r"Server is stopping, scheduler for model has stopped accepting new inference requests\Z",
    r"GRPC server is shutting down and has stopped accepting new requests\.\Z",
)
RESTRICTED = _starts(r"This (?:API|protocol) is restricted, expecting header '[^']*'\Z")

# Its answers to an inference.
STUB_DIED = _starts(r"Stub process (?:'[^']*' )?is not healthy\.\Z", before=_IN_A_BACKEND)
QUEUE_FULL = _starts(r"Exceeds maximum queue size\Z", before=_IN_A_STEP)
QUEUE_TIMEOUT = _starts(r"Request timeout expired\Z", before=_IN_A_STEP)
POOL_FULL = _starts(
    r"Failed to increase the shared memory pool size (?:for key '[^']*' )?to \d+ bytes\. ",
    before=rf"{_IN_A_BACKEND}(?:(?:TritonModelException|RuntimeError): )?",
)
UNKNOWN_REGION = _starts(r"Unable to find (?:\w+ )?shared memory region: 'amdinfer-", before=_ID)
REGION_TOO_SMALL = _starts(r"shared memory size specified with the request for output '", before=_IN_A_STEP)
UNKNOWN_SEQUENCE = _starts(
    r"inference request for sequence \S+ to model '[^']*' must specify the START flag", before=_IN_A_STEP
)
SENT_AS_UNAVAILABLE = _starts(
    *(each.pattern for each in (UNKNOWN_MODEL, NOT_SERVING, RESTRICTED, QUEUE_FULL, QUEUE_TIMEOUT))
)

# Its answers to a load, and the rows of its index.
LOAD_CAUSE = re.compile(
    r"(?:.*?is at UNAVAILABLE state: )?(?:Internal: )?(?:WorkerError: )?(?s:(.*?)[;\n]*(?:\n\nAt:\n|\Z))"
)
"""Always matches. The group is the cause, without Triton's preamble and the traceback."""
LOAD_FRAME = re.compile(r"^  (/.*)\((\d+)\): \S+$", re.MULTILINE)
"""The file and the line of each frame in that traceback, the innermost first."""
STUB_DIED_LOADING = _starts(
    r"Stub process (?:'[^']*' )?is not healthy\.", before=r"(?:[^\n]*?UNAVAILABLE state: )?(?:Internal: )?"
)
NOT_IN_REPOSITORY = _starts(r"failed to load '[^']*', failed to poll from model repository")
LOADS_REFUSED = _starts(r"explicit model load / unload is not allowed if polling is enabled")
NO_MODEL_FILE = _anywhere("was not found", "has no model file", "model file not found")
LOADING, READY, UNAVAILABLE, UNLOADED = "LOADING", "READY", "UNAVAILABLE", "unloaded"

# Lines of its log. A group holds the cause.
LOG_LINE = _starts(r"[IWE]\d{4} \d\d:")
LOG_TABLE_OR_USAGE = _starts(r"\t", "  --", r"[|+]")
LOG_FAULT = re.compile(
    r"E\d{4} |error|.libprotobuf ERROR|Signal |  what|\S+: (error|unrecognized|option|invalid)|.*GLIBC",
    re.IGNORECASE,
)
LOG_FATAL_SIGNAL = _starts(r"Signal \((6|11)\) received\.\Z")
LOG_LOCK_OWNER_DIED = _starts(r"  what\(\):  boost::interprocess::lock_exception\Z")
LOG_NO_GPU = _anywhere(
    "CUDA (?:driver version|memory pool|device count)", "CudaDriverHelper", "CUDA-capable device", "DCGM|NVML"
)
LOG_HARMLESS = _anywhere("NODELAY NOT SUPPORTED")
LOG_FAILED_LOAD = _anywhere(r"""\] ("failed to load '\S+' version .*")$""")
"""The group is a JSON string, for FAILED_LOAD."""
FAILED_LOAD = _starts(r"failed to load '(.*?)' version \d+: (.*)")
LOG_BAD_CONFIG = r""".*?Poll failed for model directory '{model}': (.*?)"?$"""
"""To be formatted with the model's escaped name."""
BAD_SYNTAX = _anywhere("text proto")
LOG_SYNTAX_FAULT = _anywhere(r"Error parsing text-format inference.ModelConfig: (.*)")

# gRPC's own reasons for UNAVAILABLE, and those of Envoy, Traefik and HAProxy for a 503 or UNAVAILABLE.
NEVER_SENT = _starts(
    r"failed to connect to all addresses",
    r"(?:errors resolving|DNS resolution failed for) ",
    r"no healthy upstream\s*\Z",
    r"upstream connect error or disconnect/reset before headers\. reset reason: "
    r"(?:(?:local |remote )?connection (?:failure|timeout)|overflow)",
    r"no available server\s*\Z",
    r"<html><body><h1>503 Service Unavailable</h1>\s*No server is available to handle this request\.",
)
"""Proof that no server saw the request."""
CONNECTION_CUT = _starts(
    r"upstream (?:connect error or disconnect/reset|request timeout)",
    r"Received http2 header with status: 50[234]",
    r"(?:Stream removed \()?(?:Socket closed|recvmsg:|sendmsg:|Cancelling all calls|GOAWAY)",
    r"CANCELLED\Z|Channel closed!|Received RST_STREAM",
)
