"""Opens the clips of a source with their masks, apart from whatever control a command draws from them."""

from collections.abc import Sequence

from vacetune.config.schema import RunConfig
from vacetune.data.control import Gray
from vacetune.data.sources.base import Source
from vacetune.distributed.ranks import Ranks
from vacetune.workflows.common.scanning import Scan, scan_dataset


def scan_with_masks(config: RunConfig, ranks: Ranks, episodes: Sequence[str] | None, needs_ids: bool) -> Scan:
    """Scans the targets with the masks that the data has, and tracks those that it marks. Every rank must call it.

    A source's own ids are read only with `needs_ids`, or if its clips have no foreground mask, because they may be
    missing where no control needs them.
    """

    def scanned(with_own_ids: bool) -> Scan:
        def layers_of(member: Source) -> frozenset[str]:
            return member.mask_layers or member.layers & ({"seg"} if with_own_ids else set())

        return scan_dataset(config.data, config.replace(control=Gray()), ranks, episodes=episodes, masks=layers_of)

    found = scanned(needs_ids)
    lacks_masks = any(not clip.layers & {"fg_mask", "seg"} for result in found.results for clip in result.clips)
    has_own_ids = any("seg" in member.layers for member in config.data.members.values())
    return scanned(True) if lacks_masks and has_own_ids and not needs_ids else found
