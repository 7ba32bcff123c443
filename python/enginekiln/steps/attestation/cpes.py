"""Names conda packages as the National Vulnerability Database does, so that scanners match them."""

import re

from enginekiln.fetch.pin import Pin

# The compilers link against this old glibc, and no program loads it.
_FOR_LINKING = r"sysroot_.*-2\.28-.*"
# The vendor and the product, by patterns for conda-forge's names.
_PRODUCTS = {
    r"bash": "gnu:bash",
    r"(binutils|ld)_impl_.*": "gnu:binutils",
    r"bzip2": "bzip:bzip2",
    r"c-ares": "c-ares:c-ares",
    r"coreutils": "gnu:coreutils",
    r"curl": "haxx:curl",
    r"ffmpeg": "ffmpeg:ffmpeg",
    r"(gcc|gxx)_impl_.*|lib(gcc|gomp|stdcxx)(-devel_.*|-ng)?": "gnu:gcc",
    r"grep": "gnu:grep",
    r"icu": "unicode:international_components_for_unicode",
    r"krb5": "mit:kerberos_5",
    r"libcurl": "haxx:libcurl",
    r"libexpat": "libexpat_project:libexpat",
    r"libffi": "libffi_project:libffi",
    r"libiconv": "gnu:libiconv",
    r"liblzma|xz": "tukaani:xz",
    r"libnghttp2": "nghttp2:nghttp2",
    r"libsqlite": "sqlite:sqlite",
    r"libssh2": "libssh2:libssh2",
    r"libuuid": "kernel:util-linux",
    r"libxcb": "x:libxcb",
    r"libxml2(-\d+)?": "xmlsoft:libxml2",
    r"libzlib": "zlib:zlib",
    r"ncurses": "gnu:ncurses",
    r"openssl": "openssl:openssl",
    r"pcre2": "pcre:pcre2",
    r"python": "python:python",
    r"readline": "gnu:readline",
    r"sed": "gnu:sed",
    r"sysroot_.*": "gnu:glibc",
    r"tar": "gnu:tar",
    r"xorg-libxdmcp": "x.org:libxdmcp",
    r"zstd": "facebook:zstandard",
}


def cpe_of(pin: Pin) -> str:
    """Return a conda package's CPE 2.3. For a package that we do not know, any vendor matches."""
    if re.fullmatch(_FOR_LINKING, pin.file):
        return ""
    known = (product for pattern, product in _PRODUCTS.items() if re.fullmatch(pattern, pin.name))
    version = pin.version.rpartition("!")[2].replace("+", r"\+")  # Without conda's epoch.
    return f"cpe:2.3:a:{next(known, f'*:{pin.name}')}:{version}:*:*:*:*:*:*:*"
