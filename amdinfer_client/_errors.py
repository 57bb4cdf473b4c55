"""Every error that a client raises, the same on all protocols.

RuntimeError
├── BadStatus                    the server did not give an answer
│   ├── ConnectionError          it could not be reached, or went away (also the builtin)
│   ├── TimeoutError             it took too long (also the builtin)
│   ├── TransportError           the transport that was asked for cannot be used
│   └── RequestRejectedError     the request is at fault (also InvalidArgumentError)
│       └── ModelNotFoundError   no such model, worker or model file (also FileNotFoundError)
├── InvalidArgumentError         (also ValueError)
├── FileNotFoundError            (also the builtin)
├── FileReadError
├── EnvironmentNotSetError
└── ExternalError

amdinfer's clients raise different classes for one fault, so ours derive from all that scripts catch.
"""

import builtins


class RuntimeError(builtins.RuntimeError):
    """The base of all errors in this package."""


class BadStatus(RuntimeError):
    """The server did not give an answer."""

    _tritons_words = _verdict = ""


class InvalidArgumentError(RuntimeError, ValueError):
    """An argument has a value that cannot be used."""


class FileNotFoundError(RuntimeError, builtins.FileNotFoundError):
    """A file that is needed does not exist."""


class FileReadError(RuntimeError):
    """A file exists but cannot be read."""


class EnvironmentNotSetError(RuntimeError):
    """An environment variable that is needed is not set."""


class ExternalError(RuntimeError):
    """Another library or process failed."""


class ConnectionError(BadStatus, builtins.ConnectionError):
    """The server could not be reached, or went away."""

    may_have_run = True
    """False when the request is known not to have reached the model, so that sending it again is safe."""


class TimeoutError(BadStatus, builtins.TimeoutError):
    """No answer came in time. The model may still be working on the request."""


class TransportError(BadStatus):
    """The transport that was asked for cannot be used with this server, model or data."""


class RequestRejectedError(BadStatus, InvalidArgumentError):
    """The request is at fault: a wrong name, type, shape or value."""


class ModelNotFoundError(RequestRejectedError, FileNotFoundError):
    """The server has no such model, worker or model file."""
