"""Images and PDFs on their way in: told apart by their bytes, checked, and cut to a size that every provider takes."""

import base64
import binascii
import hashlib
import io
import logging
import re
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, WithJsonSchema

from perdure.errors import InvalidRequest, TooLarge
from perdure.text import clean, headline
from perdure.types.messages import AttachmentRef, Message, ToolResult

if TYPE_CHECKING:
    from PIL.Image import Image

MAX_BYTES = 20 * 2**20
MAX_PIXELS = 120_000_000
MAX_PAGES = 100
MAX_IN_A_RESULT = 10
SIDE = 2000
"""The longest side that is sent, in pixels."""
SENT_BYTES = 3_750_000
"""5 MB in base64."""
TOKENS_A_PAGE = 2000

_SENT_AS_THEY_ARE = ("JPEG", "PNG", "WEBP")
_READ = (*_SENT_AS_THEY_ARE, "GIF", "BMP", "TIFF", "AVIF")
_HEIC = rb"....ftyp(hei[cxms]|hev[cx]|mif1|msf1)"
_MAGIC = re.compile(
    rb"%PDF-|\x89PNG\r\n|\xff\xd8\xff|GIF8[79]a|RIFF....WEBP|BM....\0\0\0\0|II\*\0|MM\0\*|....ftypavi[fs]|" + _HEIC,
    re.DOTALL,
)


def _decoded(data: Any) -> Any:
    if not isinstance(data, str):
        return data
    try:
        return base64.b64decode("".join(data.split()), validate=True)
    except (binascii.Error, ValueError):
        raise ValueError("must be base64, with no `data:` before it") from None


class Attachment(BaseModel, frozen=True):
    """An image or a PDF, for a message to carry or a tool to return."""

    model_config = ConfigDict(extra="forbid", use_attribute_docstrings=True, hide_input_in_errors=True)

    data: Annotated[
        bytes, BeforeValidator(_decoded), WithJsonSchema({"type": "string", "contentEncoding": "base64"})
    ] = Field(repr=False)
    """The file's bytes, or their base64: at most 20 MiB."""
    media_type: str | None = None
    """What it is said to be. The bytes decide."""
    name: str | None = None

    @classmethod
    def from_url(cls, url: str, name: str | None = None) -> Self:
        """From a `data:` URL. No other kind is fetched, since it could point into the server's own network."""
        head, _, data = url.partition(",")
        if not re.fullmatch("data:.*;base64", head):
            raise ValueError("must be a `data:` URL in base64; perdure does not fetch URLs")
        return cls(data=_decoded(data), name=name)

    @classmethod
    def read(cls, path: str | Path) -> Self:
        path = Path(path)
        try:
            with path.open("rb") as file:
                return cls(data=file.read(MAX_BYTES + 1), name=path.name)
        except OSError as error:
            raise InvalidRequest(f"Cannot attach {path}: {error.strerror}.") from None


def is_attachable(start: bytes) -> bool:
    """Whether a file that begins with these 16 bytes is an image or a PDF."""
    return bool(_MAGIC.match(start))


def prepare(attachment: Attachment) -> AttachmentRef:
    """A reference that still has its bytes, or `InvalidRequest`. It can take a second, so call it in a thread."""
    data = attachment.data
    name = headline(clean(attachment.name or ""), 200)
    if len(data) > MAX_BYTES:
        raise TooLarge(f"{name or 'An attachment'} is over the limit of 20 MiB. Make it smaller, or split it.")
    if data.startswith(b"%PDF-"):
        media_type, tokens = "application/pdf", TOKENS_A_PAGE * _pages(data, name or "The PDF")
    else:
        data, media_type, tokens = _image(data, name or "The attachment")
    return AttachmentRef(
        hash=hashlib.sha256(data).hexdigest(),
        media_type=media_type,
        name=name or f"attachment.{media_type.partition('/')[2]}",
        size=len(data),
        tokens=tokens,
        data=data,
    )


def user_message(text: str, attachments: Sequence[Attachment]) -> Message:
    """For a client that sends its whole thread each time, which a refused attachment would block for good."""
    text, files = _with_notes(text, attachments)
    return Message(role="user", content=text or ("[See what is attached.]" if files else ""), attachments=files or None)


def tool_result(text: str, attachments: Sequence[Attachment]) -> ToolResult:
    """The tool has done its work, so a refused attachment does not make the call an error."""
    if (surplus := len(attachments) - MAX_IN_A_RESULT) > 0:
        text += f"\n[{surplus} more attachments are left out: a result holds at most {MAX_IN_A_RESULT}.]"
    text, files = _with_notes(text, attachments[:MAX_IN_A_RESULT])
    named = [f"[Attached: {file.name}]" for file in files]
    return ToolResult(content="\n".join(filter(None, [text, *named])), attachments=files or None)


def _with_notes(text: str, attachments: Sequence[Attachment]) -> tuple[str, list[AttachmentRef]]:
    files, notes = [], []
    for attachment in attachments:
        try:
            files.append(prepare(attachment))
        except InvalidRequest as error:
            notes.append(f"[An attachment is left out: {error}]")
    return "\n".join(filter(str.strip, [clean(text), *notes])), files


def _pages(data: bytes, name: str) -> int:
    import pypdf

    logging.getLogger("pypdf").setLevel(logging.CRITICAL)  # it reports each flaw that it works around
    try:
        pdf = pypdf.PdfReader(io.BytesIO(data))
        pages = None if pdf.is_encrypted else len(pdf.pages)
    except pypdf.errors.DependencyError:
        pages = None
    except Exception:  # a parser of damaged files raises whatever it runs into
        pages = 0
    if pages is None:
        raise InvalidRequest(f"{name} is encrypted, so a model cannot read it. Save a copy without a password.")
    if not pages:
        raise InvalidRequest(f"{name} is a damaged PDF. Export it again.")
    if pages > MAX_PAGES:
        raise TooLarge(f"{name} has {pages} pages, which is over the limit of {MAX_PAGES}. Split it.")
    return pages


def _image(data: bytes, name: str) -> tuple[bytes, str, int]:
    from PIL import ExifTags, Image, ImageOps

    too_large = TooLarge(f"{name} is over the limit of {MAX_PIXELS // 10**6} megapixels. Scale it down.")
    try:
        image: Image.Image = Image.open(io.BytesIO(data), formats=_READ)
        if image.width * image.height > MAX_PIXELS:
            raise too_large
        kind = image.format or ""
        is_upright = image.getexif().get(ExifTags.Base.Orientation, 1) == 1
        fits = max(image.size) <= SIDE and len(data) <= SENT_BYTES and image.mode != "CMYK"
        if kind in _SENT_AS_THEY_ARE and is_upright and fits:
            image.load()
        else:
            if image.mode.startswith("I;16"):  # Pillow would clip a 16-bit scan to white
                image = image.convert("I").point(lambda level: level / 256).convert("L")
            image.thumbnail((SIDE, SIDE))
            image = ImageOps.exif_transpose(image)
            data, kind = _encode(image, is_photo=kind in ("JPEG", "MPO", "AVIF"))
    except Image.DecompressionBombError:
        raise too_large from None
    except (OSError, ValueError, SyntaxError, EOFError):
        raise InvalidRequest(_why_not(data, name)) from None
    return data, f"image/{kind.lower()}", 85 + image.width * image.height // 750


def _encode(image: "Image", is_photo: bool) -> tuple[bytes, str]:
    """PNG keeps a screenshot's text sharp. What is too large that way is a photo."""
    import PIL.Image

    image = image.convert("RGBA")
    if not is_photo:
        image.save(png := io.BytesIO(), "PNG")
        if png.tell() <= SENT_BYTES:
            return png.getvalue(), "PNG"
    on_white = PIL.Image.alpha_composite(PIL.Image.new("RGBA", image.size, "white"), image)
    on_white.convert("RGB").save(jpeg := io.BytesIO(), "JPEG", quality=85)
    return jpeg.getvalue(), "JPEG"


def _why_not(data: bytes, name: str) -> str:
    if re.match(_HEIC, data, re.DOTALL):
        return f"{name} is a HEIC image, which models do not take. Export it as JPEG."
    if is_attachable(data):
        return f"{name} is a damaged image. Export it again."
    return (
        f"{name} is not an image or a PDF. Attach PNG, JPEG, WebP, GIF, BMP, TIFF, AVIF or PDF. "
        "For any other file, put it in the workspace and name it in the message."
    )
