"""Finds installed packages that were built for CUDA, beside a PyTorch that was built for ROCm."""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from shlex import quote

from elftools.elf.dynamic import DynamicSegment
from elftools.elf.elffile import ELFFile

from llmhip._diagnose.code_objects import PARSER_ERRORS
from llmhip._diagnose.doctor.budget import OutOfTime, in_time
from llmhip._diagnose.doctor.pytorch import Torch
from llmhip._diagnose.doctor.sysroot import Sysroot
from llmhip._diagnose.findings import Check, Finding

TORCH_CUDA = r"lib(?:torch|c10)_cuda"
CUDA = TORCH_CUDA + r"|lib(?:cuda|cudart|cublas|cublasLt|cudnn|cufft|curand|cusolver|cusparse|nccl|nvrtc)\b"
HIP = r"lib(?:amdhip64|torch_hip|c10_hip|hipblas|rocblas)"
EITHER = re.compile(f"{CUDA}|{HIP}".encode())
# CUDA's own libraries, packages that carry every vendor's, and large trees that hold no extension.
PASSED_OVER = {"nvidia", "triton", "torch", "__pycache__", "include"}
SMALL_BYTES = 1 << 18


@dataclass(frozen=True)
class Library:
    site: str
    name: str  # within the site
    needs: list[str]

    def links(self, pattern: str) -> list[str]:
        return [needed for needed in self.needs if re.match(pattern, needed)]


def check_extensions(root: Sysroot, torch: Torch) -> Iterator[Finding]:
    packages: dict[tuple[str, str], list[Library]] = {}
    gaps: list[str] = []
    try:
        for site, name, path in in_time(_shared_objects(root, torch.sites, gaps)):
            try:
                if needs := _needed_libraries(path):
                    packages.setdefault((site, name.partition("/")[0]), []).append(Library(site, name, needs))
            except (OSError, *PARSER_ERRORS):
                gaps.append(f"{site}/{name}: cannot be read as a library")
    except OutOfTime as error:
        gaps.append(str(error))

    for libraries in packages.values():
        for_cuda = [library for library in libraries if library.links(CUDA)]
        # Some packages ship a library for each vendor, and choose as they load.
        if for_cuda and not any(library.links(HIP) for library in libraries):
            yield _cuda_extension(root, torch, max(for_cuda, key=lambda each: len(each.links(TORCH_CUDA))))
    if gaps:
        cause = "Could not tell for every installed package whether it was built for CUDA."
        yield Finding("extensions-unknown", "note", cause, "\n".join(gaps[-5:]), Check(f"{torch.pip} list"))


def _cuda_extension(root: Sysroot, torch: Torch, library: Library) -> Finding:
    package = _distribution(root, library)
    return Finding(
        "cuda-extension",
        "error" if library.links(TORCH_CUDA) else "warning",  # those cannot even be imported
        f"{package} was built for CUDA, and PyTorch for ROCm. Remove it, then install any ROCm build of it.",
        f"{library.site}/{library.name} links {', '.join(library.links(CUDA))}",
        f"{torch.pip} uninstall {quote(package)}",
    )


def _shared_objects(root: Sysroot, sites: list[str], gaps: list[str]) -> Iterator[tuple[str, str, Path]]:
    """Follows no link to a folder."""
    for site in dict.fromkeys(filter(root.exists, sites)):
        top = root.locate(site)
        for folder, folders, files in in_time(os.walk(top, onerror=lambda error: gaps.append(str(error)))):
            # Only what can be imported, which also keeps the standard library out of site-packages.
            folders[:] = sorted(
                name
                for name in folders
                if name not in PASSED_OVER and (name.isidentifier() or ".egg" in name)
            )
            for file in sorted(file for file in files if file.endswith(".so")):
                path = Path(folder, file)
                name = str(path.relative_to(top))
                try:
                    if (path := root.locate(f"{site}/{name}") if path.is_symlink() else path).is_file():
                        yield site, name, path
                except OSError as error:
                    gaps.append(str(error))


def _needed_libraries(path: Path) -> list[str]:
    with path.open("rb") as file:
        # Most files are small and name neither vendor, and searching is much quicker than parsing.
        if path.stat().st_size < SMALL_BYTES and not EITHER.search(file.read()):
            return []
        return [
            tag.needed  # type: ignore[attr-defined]
            for segment in ELFFile(file).iter_segments()
            if isinstance(segment, DynamicSegment)
            for tag in segment.iter_tags("DT_NEEDED")
        ]


def _distribution(root: Sysroot, library: Library) -> str:
    """The name that pip knows it by, or failing that the one that it is imported by."""
    for record in root.glob(library.site, "*.dist-info/RECORD"):
        if f"\n{library.name}," in f"\n{root.text(record)}":
            return PurePosixPath(record).parent.name.partition("-")[0]
    return re.split(r"[-./]", library.name)[0]
