"""Shows what training would see."""

import logging
from itertools import islice

from eagle.config import DataConfig, TargetConfig
from eagle.console import literal_console
from eagle.data.conversations import Rejects
from eagle.data.mixing import check_sources, describe_sources, read_mix, sources
from eagle.data.samples import coloured
from eagle.data.store import Store, is_store
from eagle.data.writer import Writer
from eagle.target import load_target
from eagle.target.loading import load_chat

log = logging.getLogger(__name__)


def preview(target: TargetConfig, data: DataConfig, rows: int, seed: int = 0) -> None:
    if is_store(data.path):
        store = Store(str(data.path))
        chat = load_chat(store.target_settings(target))
        samples = [store.train.read(index, ()) for index in range(min(rows, len(store.train)))]
    else:
        check_sources(data)
        for line in describe_sources(data):
            log.info("%s", line)
        rejects = Rejects()
        given = list(islice(read_mix(data, rejects), rows))
        writer = Writer(load_target(target), data, ())
        conversations = given if sources(data) else writer.prompts("sample", rows, seed)
        chat, samples = writer.target.chat, writer.write(conversations, seed, False, rejects)
        writer.omissions.warn()
        rejects.check(1)
    console = literal_console()
    for sample in samples:
        console.print(f"{sample.origin}: {sum(sample.mask)} of {len(sample.mask)} tokens supervised", style="bold")
        console.print(coloured(sample, chat), "", sep="\n", soft_wrap=True)
