"""Implements `inspect --html`: one self-contained page with the memory plan and layer costs."""

from pathlib import Path

from glowbridge.bundle.destinations import check_file
from glowbridge.bundle.folder import folder_of, read_manifest, write_files
from glowbridge.bundle.plan import Plan
from glowbridge.bundle.templating import template_environment
from glowbridge.core.errors import UsageError

_TEMPLATES = template_environment(Path(__file__).parent, autoescape=True)
_TEMPLATES.filters["grouped"] = "{:,}".format


def write_page(bundle: Path, file: Path | None) -> Path:
    """Write the page to `file`, or else to NAME.html beside the bundle, and return its path."""
    if bundle.is_file() and bundle.suffix != ".json":
        raise UsageError(f"--html draws a bundle; compile {bundle} first, and give its folder")
    manifest = read_manifest(bundle)
    if file is None:
        file = folder_of(bundle) / f"{manifest.name}.html"
        if file.is_file() and not _is_earlier_page(file, manifest.name):
            raise UsageError(
                f"{file} was not written by glowbridge and would be overwritten; "
                "move it, or name another file after --html"
            )
    if file.suffix not in (".html", ".htm"):
        raise UsageError(f"--html takes a file whose name ends in .html, not {file}")
    check_file(file, made_from=[bundle])
    page = _TEMPLATES.get_template("page.html.j2").render(
        manifest=manifest, in_use=_bytes_in_use(manifest.plan)
    )
    write_files({file.name: page.encode()}, file.parent)
    return file


def _is_earlier_page(file: Path, name: str) -> bool:
    return f"<title>{name}: memory and cost</title>".encode() in file.read_bytes()


def _bytes_in_use(plan: Plan) -> list[int]:
    """Return the activation bytes that are live during each call. Overlapping bytes count once."""
    used, ends = [0] * len(plan.calls), [0] * len(plan.calls)
    for buffer in sorted(plan.buffers, key=lambda buffer: buffer.offset):
        end = buffer.offset + buffer.size
        for call in range(buffer.first, buffer.last + 1):
            used[call] += max(end - max(ends[call], buffer.offset), 0)
            ends[call] = max(ends[call], end)
    return used
