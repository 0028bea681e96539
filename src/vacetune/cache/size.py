"""The size of a cache entry, worked out in advance.

This module does not import torch, so that `check` starts quickly.
"""

from vacetune.data.recipe import Recipe


def entry_bytes(recipe: Recipe, value_bytes: int) -> int:
    """Returns the approximate bytes of a recipe's cache entry. `value_bytes` is the size of one latent value.

    A latent position stands for 8x8 pixels of 4 frames, and holds 16 values for each encoded video.
    """
    (frames, size, references), layers = recipe.shape, recipe.clip.layers
    for_a_position = 2 * 16 * value_bytes  # the target and the control
    if recipe.has_mask:
        for_a_position += 16 * value_bytes + 64  # what the mask keeps, and the mask
    if layers & {"fg_mask", "boxes"}:
        for_a_position += 2  # the foreground's fraction, in fp16
    return ((frames + 3) // 4 * for_a_position + references * 16 * value_bytes) * size.height * size.width // 64
