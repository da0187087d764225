"""Prints the launch digest of an IGVM file, as sev-snp-measure computes it.

That package cannot read IGVM, so this walks the file's headers and hands it the pages.
"""

import struct
import sys
from collections.abc import Iterator
from pathlib import Path

from sevsnpmeasure.gctx import GCTX

PAGE = 4096
PARAMETER_AREA, PAGE_DATA, PARAMETER_INSERT, VP_CONTEXT = 0x301, 0x302, 0x303, 0x304
NORMAL, SECRETS, CPUID = 0, 1, 2


def headers(image: bytes) -> Iterator[tuple[int, bytes]]:
    offset, size = struct.unpack_from("<II", image, 8)
    end = offset + size
    while offset < end:
        kind, length = struct.unpack_from("<II", image, offset)
        yield kind, image[offset + 8 : offset + 8 + length]
        offset += 8 + (length + 7) // 8 * 8


def page_at(image: bytes, offset: int) -> bytes:
    return image[offset : offset + PAGE] if offset else bytes(PAGE)


def launch_digest(image: bytes) -> str:
    context = GCTX()
    area_sizes: dict[int, int] = {}
    for kind, body in headers(image):
        if kind == PARAMETER_AREA:
            size, index = struct.unpack_from("<QI", body)
            area_sizes[index] = size
        elif kind == PARAMETER_INSERT:
            address, _, index = struct.unpack_from("<QII", body)
            context.update_unmeasured_pages(address, area_sizes[index])
        elif kind == VP_CONTEXT:
            _, _, offset = struct.unpack_from("<QII", body)
            context.update_vmsa_page(page_at(image, offset))
        elif kind == PAGE_DATA:
            address, _, offset, flags, page_type = struct.unpack_from("<QIIIH", body)
            if (flags, page_type) == (0, NORMAL):
                context.update_normal_pages(address, page_at(image, offset))
            elif (flags, page_type) == (0, SECRETS):
                context.update_secrets_page(address)
            elif (flags, page_type) == (0, CPUID):
                context.update_cpuid_page(address)
            else:
                sys.exit(f"the page at {address:#x} has flags {flags} and type {page_type}")
    return context.hex_ld()


if __name__ == "__main__":
    print(launch_digest(Path(sys.argv[1]).read_bytes()))
