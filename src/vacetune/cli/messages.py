"""How a failure reaches the user: as a few lines and an exit status, and not as a traceback."""

import errno
import sys
from typing import NoReturn

from vacetune.config.hydra_errors import reworded
from vacetune.distributed import joining, launcher


def explained(error: Exception) -> str:
    """Returns an error's message. One from Hydra or the operating system is reworded to say what to do."""
    if isinstance(error, OSError) and error.strerror:
        full = error.errno in (errno.ENOSPC, errno.EDQUOT) or "No space" in error.strerror
        advice = (
            "Free some space and start again; nothing saved is lost." if full else "Check the path and its permissions."
        )
        return f"{error.filename or 'A file operation failed'}: {error.strerror}. {advice}"
    return reworded(error)


def exit_with(message: str, status: int) -> NoReturn:
    """Prints the message from one rank, leaves the job without waiting for the others, and exits with `status`."""
    launcher.report_once(f"Error: {message}" if status == 1 else message)
    joining.leave(together=False)
    sys.exit(status)
