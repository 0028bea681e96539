"""All that we import from DiffSynth, behind a guard for the attention packages that it imports in turn."""

import sys
from importlib import import_module
from importlib.util import find_spec

from vacetune.console import warn


def _hide_broken_attention_packages() -> None:
    """Makes each optional attention package that fails to import look absent, with a warning.

    DiffSynth does without these packages if they are absent, but fails if one was built for another torch.
    """
    for name in ("flash_attn", "flash_attn_interface", "sageattention", "xformers"):
        try:
            if find_spec(name):
                import_module(name)
        except Exception as error:  # a compiled extension can fail in any way
            cause = str(error).strip().partition("\n")[0][:200]
            warn(f"{name} is installed but can't be imported ({cause}), so it is not used. Build it for this torch.")
            sys.modules[name] = None  # type: ignore[assignment]  # importing it now raises ModuleNotFoundError


_hide_broken_attention_packages()

from diffsynth.configs import MODEL_CONFIGS  # noqa: E402
from diffsynth.core.loader.file import convert_keys_dict_to_single_str  # noqa: E402
from diffsynth.core.vram.initialization import skip_model_initialization  # noqa: E402
from diffsynth.diffusion.flow_match import FlowMatchScheduler  # noqa: E402
from diffsynth.models.wan_video_dit import precompute_freqs_cis_3d, sinusoidal_embedding_1d  # noqa: E402
from diffsynth.models.wan_video_text_encoder import HuggingfaceTokenizer, basic_clean, whitespace_clean  # noqa: E402

__all__ = [
    "MODEL_CONFIGS",
    "FlowMatchScheduler",
    "HuggingfaceTokenizer",
    "basic_clean",
    "convert_keys_dict_to_single_str",
    "precompute_freqs_cis_3d",
    "sinusoidal_embedding_1d",
    "skip_model_initialization",
    "whitespace_clean",
]
