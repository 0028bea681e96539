"""Composing a run's settings outside the command line."""

import hydra
from omegaconf import OmegaConf

from vacetune.config import overrides
from vacetune.config import schema as config


def settings(*words: object) -> config.Run:
    with hydra.initialize_config_dir(str(overrides.CONF), version_base="1.3"):
        composed = hydra.compose("config", [overrides.as_typed(str(word), multirun=False) for word in words])
    return config.build(OmegaConf.to_container(composed, resolve=True))[0]
