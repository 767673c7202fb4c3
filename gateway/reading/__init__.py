"""Takes a model's output apart as it streams. However that is cut, the parts add up to the same."""

from gateway.reading.channel_reader import ChannelReader
from gateway.reading.reader import Reader, ReaderSettings
from gateway.reading.tag_reader import TagReader


def reader_for(settings: ReaderSettings) -> Reader:
    return ChannelReader(settings) if settings.form.has_channels else TagReader(settings)
