"""Which release of moesplit this is."""

from importlib.metadata import version

RELEASE = version("moesplit")
FIRST_RELEASE = "0.1.0"  # whose services do not say theirs
