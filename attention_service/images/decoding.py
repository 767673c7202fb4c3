"""From a file's bytes to the picture that a person sees. This needs the images extra."""

import io
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageCms, PngImagePlugin, UnidentifiedImageError

from moesplit.errors import InvalidRequest
from moesplit.wire.request_limits import MAX_ASPECT_RATIO, MAX_IMAGE_BYTES, MAX_IMAGE_PIXELS

_FORMATS = ("PNG", "JPEG", "WEBP", "GIF")
_TURNS = {  # for each of EXIF's orientations
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_SIDEWAYS = (5, 6, 7, 8)
_TOO_LARGE = f"has more than {MAX_IMAGE_PIXELS:,} pixels"
_DECODERS = threading.Semaphore(2)  # which bounds their memory

warnings.simplefilter("ignore", Image.DecompressionBombWarning)  # our own limit is lower
PngImagePlugin.MAX_TEXT_CHUNK = MAX_IMAGE_BYTES  # editors keep whole documents there


@contextmanager
def _opened(data: bytes) -> Iterator[Image.Image]:
    """Errors complete a sentence that starts with the image."""
    try:
        with Image.open(io.BytesIO(data), formats=_FORMATS) as image:
            if image.width * image.height > MAX_IMAGE_PIXELS:
                raise InvalidRequest(_TOO_LARGE)
            if max(image.size) > MAX_ASPECT_RATIO * min(image.size):
                raise InvalidRequest(f"is more than {MAX_ASPECT_RATIO} times as long as it is wide")
            yield image
    except InvalidRequest:
        raise
    except Image.DecompressionBombError:
        raise InvalidRequest(_TOO_LARGE) from None
    except UnidentifiedImageError:
        raise InvalidRequest("is not a PNG, JPEG, WebP or GIF file") from None
    except Exception as error:  # Pillow's decoders raise many kinds
        raise InvalidRequest(f"is damaged ({error})") from None


def _orientation(image: Image.Image) -> int:
    """Like a browser, it reads only what precedes the pixels, and ignores what makes no sense."""
    try:
        return int(Image.Image.getexif(image)[ExifTags.Base.Orientation])
    except Exception:
        return 1


def size_of(data: bytes) -> tuple[int, int]:
    """Its height and width when it is upright. Damage is looked for, the cheapest way first."""
    with _opened(data) as image:
        image.verify()
    with _opened(data) as image, _DECODERS:
        size = image.size if _orientation(image) in _SIDEWAYS else (image.height, image.width)
        image.draft(None, (1, 1))
        image.load()
        return size


def pixels_of(data: bytes, height: int, width: int) -> NDArray[np.uint8]:
    """[height, width, 3]. Of an animation, it is the first frame."""
    with _opened(data) as image, _DECODERS:
        turn = _TURNS.get(_orientation(image))
        upright = _in_rgb(image if turn is None else image.transpose(turn))
        return np.array(upright.resize((width, height), Image.Resampling.BICUBIC))


def _in_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I"):  # grey in 16 bits, which Pillow would clip
        shades = np.asarray(image)
        is_clear = shades == image.info.get("transparency", -1)
        image = Image.fromarray(np.where(is_clear, 255, shades >> 8).astype(np.uint8))
    if image.mode == "CMYK" and (profile := image.info.get("icc_profile")):
        with suppress(ImageCms.PyCMSError):
            screen = ImageCms.createProfile("sRGB")
            printed = io.BytesIO(profile)
            image = ImageCms.profileToProfile(image, printed, screen, outputMode="RGB") or image
    if image.has_transparency_data:
        layer = image if image.mode == "RGBA" else image.convert("RGBA")
        image = Image.new("RGB", layer.size, "white")
        image.paste(layer, mask=layer)
    return image if image.mode == "RGB" else image.convert("RGB")
