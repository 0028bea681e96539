"""How a failure reaches the user: as a few lines and an exit status, and not as a traceback."""

import errno
import re
import shlex
import sys
from typing import NoReturn

from hydra.errors import MissingConfigException, OverrideParseException

from vacetune.config import overrides
from vacetune.distributed import joining, launcher


def explained(error: Exception) -> str:
    """Returns an error's message. One from Hydra or the operating system is reworded to say what to do."""
    message = str(error)
    if isinstance(error, OverrideParseException):
        key, _, value = error.override.partition("=")
        line = shlex.quote(f"{key}={overrides.quoted(value)}")
        return f"Hydra can't parse {error.override}. If the value is plain text, type: {line}"
    if isinstance(error, MissingConfigException) and error.missing_cfg_file and error.options:
        group, _, option = error.missing_cfg_file.rpartition("/")
        return f"{group}={option} is not an option. Use one of: {', '.join(error.options)}."
    if unknown := re.match(r"Could not override '([^']+)'", message):
        return str(overrides.unknown_key(unknown[1]))
    if swept := re.match(r"Ambiguous value for argument '(.+)'", message):
        return f"{swept[1]} has several values. Add -m to sweep over them, or put a list in [brackets]."
    if isinstance(error, OSError) and error.strerror:
        full = error.errno in (errno.ENOSPC, errno.EDQUOT) or "No space" in error.strerror
        advice = "Free some space and start again; nothing saved is lost." if full else "Check the path and its rights."
        return f"{error.filename or 'A file operation failed'}: {error.strerror}. {advice}"
    return message


def exit_with(message: str, status: int) -> NoReturn:
    """Prints the message from one rank, leaves the job without waiting for the others, and exits with `status`."""
    launcher.report_once(f"Error: {message}" if status == 1 else message)
    joining.leave(together=False)
    sys.exit(status)
