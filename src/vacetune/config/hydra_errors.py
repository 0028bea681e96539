"""Rewords the errors of Hydra and OmegaConf so that they say what to do."""

import re
import shlex

from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from omegaconf.errors import OmegaConfBaseException

from vacetune.config import overrides

HYDRA_ERRORS = (HydraException, OmegaConfBaseException)


def reworded(error: Exception) -> str:
    """Returns the message for an error in the overrides. Any other error keeps its own."""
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
    return message
