"""The typed config, and how it is loaded."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from vacetune.config.loading import load_config

__all__ = ["load_config"]


def __getattr__(name: str) -> Any:
    # Imported on first use, so that `--help` needs no schema and the workflows need no Hydra.
    if name == "load_config":
        from vacetune.config.loading import load_config

        return load_config
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
