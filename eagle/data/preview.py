"""A preview prints samples as training would see them."""

import logging
from itertools import islice

from eagle.config import DataConfig, TargetConfig
from eagle.console import literal_console
from eagle.data.conversations import Rejects
from eagle.data.mixing import check_sources, describe_sources, read_mix, sources
from eagle.data.samples import Sample, coloured
from eagle.data.store import Store, is_store
from eagle.data.writer import Writer
from eagle.target import load_target
from eagle.target.chat import Chat
from eagle.target.loading import load_chat

log = logging.getLogger(__name__)


def preview(target: TargetConfig, data: DataConfig, rows: int, seed: int = 0) -> None:
    """Print the samples of the data's first `rows` rows, with their supervised tokens marked."""
    if is_store(data.path):
        store = Store(str(data.path))
        chat = load_chat(store.target_settings(target))
        count = min(rows, len(store.train))
        samples = [store.train.read(index, taps=()) for index in range(count)]
    else:
        chat, samples = _make_samples(target, data, rows, seed)
    console = literal_console()
    for sample in samples:
        console.print(f"{sample.origin}: {sum(sample.mask)} of {len(sample.mask)} tokens supervised", style="bold")
        console.print(coloured(sample, chat), "", sep="\n", soft_wrap=True)


def _make_samples(target: TargetConfig, data: DataConfig, rows: int, seed: int) -> tuple[Chat, list[Sample]]:
    """Make samples as capture would, without features. Return the target's chat format with them."""
    check_sources(data)
    for line in describe_sources(data):
        log.info("%s", line)
    rejects = Rejects()
    conversations = list(islice(read_mix(data, rejects), rows))
    writer = Writer(load_target(target), data, ())
    if not sources(data):
        conversations = writer.prompts("sample", rows, seed)
    chat = writer.target.chat
    samples = writer.write(conversations, seed, False, rejects)
    writer.omissions.warn()
    rejects.check(1)  # this fails only if every row was rejected
    return chat, samples
