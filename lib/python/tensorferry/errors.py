"""What the library raises. Each error names the peer, request and limit concerned."""


class Error(Exception):
    """The base of them all."""


class ConfigError(Error):
    """A setting is wrong, or does not fit this machine."""


class InvalidArgument(Error, ValueError):
    """The call can never succeed as made."""


class Timeout(Error, TimeoutError):
    """The wait ended. A send that times out has sent nothing."""


class PeerLost(Error):
    """The peer died, closed or fell silent. The outcome is unknown."""


class Exhausted(Error):
    """There is no room, within the limits and the time allowed."""


class Expired(Error):
    """A message or ticket ended before it was read."""


class Cancelled(Error):
    """The request was cancelled."""


class Corrupt(Error):
    """What arrived is malformed, or fails its checksum."""


class Closed(Error):
    """The endpoint is closed or belongs to the parent process, or the message is released."""


class DeviceError(Error):
    """A call to CUDA failed."""


# In the order of C++'s ErrorCode. The extension module makes instances of these, and must run no
# bytecode to do so. So none of them may define `__init__` or `__new__`.
_BY_CODE = (
    Error,
    ConfigError,
    InvalidArgument,
    Timeout,
    PeerLost,
    Exhausted,
    Expired,
    Cancelled,
    Corrupt,
    Closed,
    DeviceError,
)
