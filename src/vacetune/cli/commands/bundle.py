"""`vacetune bundle` cuts loose footage into bundles."""

from pathlib import Path

from vacetune.cli.job import Job
from vacetune.console import command, counted, say, warn
from vacetune.data.bundling.cut import cut
from vacetune.errors import UserError
from vacetune.storage.files import read_text


def run(job: Job) -> None:
    given, settings = job.arguments, job.arguments.bundle
    if not (given.depth and given.out and given.caption is not None):
        raise UserError("`bundle` needs depth=, caption= and out=, and none of them can be null.")
    footage = {name: path for name in ("rgb", "depth", "seg", "mask", "normal") if (path := getattr(given, name))}
    caption = read_text(Path(given.caption).expanduser()) if given.caption.lower().endswith(".txt") else given.caption
    episode = given.out / (settings.episode or (given.rgb or given.depth).stem)
    windows, largest_id = cut(footage, caption.strip(), episode, settings)

    say(f"Wrote {counted(len(windows), 'bundle')} of {len(windows[0])} frames to {episode}")
    if len(windows[0]) < settings.window:
        warn(f"The footage is shorter than bundle.window={settings.window}, so it is one short bundle.")
    more = {"data__max_seg_id": largest_id} if largest_id > job.config.data.max_seg_id else {}
    if given.rgb:
        say(f"Next: {command('check', data='bundles', data__root=given.out, **more)}")
    else:
        rendering = command("render", run="RUN", data="bundles", data__root=given.out, out="DIR")
        say(f"There is no rgb, so they can be rendered but not trained on. Next: {rendering}")
