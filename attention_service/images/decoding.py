"""From a file's bytes to the picture that a person sees. This needs the images extra."""

import io
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageCms, ImageOps, UnidentifiedImageError

from moesplit.errors import InvalidRequest
from moesplit.wire.request_limits import MAX_ASPECT_RATIO, MAX_IMAGE_PIXELS

_FORMATS = ("PNG", "JPEG", "WEBP", "GIF")
_SIDEWAYS = (5, 6, 7, 8)  # orientations
_TOO_LARGE = f"has more than {MAX_IMAGE_PIXELS:,} pixels"
_DECODERS = threading.Semaphore(2)  # which bounds their memory

warnings.simplefilter("ignore", Image.DecompressionBombWarning)  # our own limit is lower


@contextmanager
def _loaded(data: bytes) -> Iterator[Image.Image]:
    """Errors complete a sentence that starts with the image."""
    try:
        with Image.open(io.BytesIO(data), formats=_FORMATS) as image:
            if image.width * image.height > MAX_IMAGE_PIXELS:
                raise InvalidRequest(_TOO_LARGE)
            if max(image.size) > MAX_ASPECT_RATIO * min(image.size):
                raise InvalidRequest(f"is more than {MAX_ASPECT_RATIO} times as long as it is wide")
            with _DECODERS:
                image.load()
                yield image
    except InvalidRequest:
        raise
    except Image.DecompressionBombError:
        raise InvalidRequest(_TOO_LARGE) from None
    except UnidentifiedImageError:
        raise InvalidRequest("is not a PNG, JPEG, WebP or GIF file") from None
    except Exception as error:  # Pillow's decoders raise many kinds
        raise InvalidRequest(f"is damaged ({error})") from None


def size_of(data: bytes) -> tuple[int, int]:
    """Its height and width when it is upright. It is decoded, to find any damage."""
    with _loaded(data) as image:
        is_sideways = image.getexif().get(ExifTags.Base.Orientation) in _SIDEWAYS
        return image.size if is_sideways else (image.height, image.width)


def pixels_of(data: bytes, height: int, width: int) -> NDArray[np.uint8]:
    """[height, width, 3]. Of an animation, it is the first frame."""
    with _loaded(data) as image:
        ImageOps.exif_transpose(image, in_place=True)
        return np.array(_in_rgb(image).resize((width, height), Image.Resampling.BICUBIC))


def _in_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I"):  # grey in 16 bits, which Pillow would clip
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.mode == "CMYK" and (profile := image.info.get("icc_profile")):
        with suppress(ImageCms.PyCMSError):
            screen = ImageCms.createProfile("sRGB")
            printed = io.BytesIO(profile)
            image = ImageCms.profileToProfile(image, printed, screen, outputMode="RGB") or image
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")
