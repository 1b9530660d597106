"""Reads the identifiers that distinguish this host from others, and from clones of its disk."""

import fcntl
import os
import struct
from array import array
from pathlib import Path
from typing import Self
lazy import socket

import msgspec

_SIOCETHTOOL, _ETHTOOL_GPERMADDR, _MAX_ADDRESS_BYTES = 0x8946, 0x20, 32
_NET_ADDR_PERM = "0"
_CONTAINER_MARKERS = (".dockerenv", "run/.containerenv")
_PLACEHOLDER_UUIDS = ("03000200-0400-0500-0006-000700080009", "00020003-0004-0005-0006-000700080009")
"""Firmware defaults that many boards share."""


class HostIdentifiers(msgspec.Struct, frozen=True):
    """The identifiers of a host. One that is absent or unreadable is empty."""

    installation_id: str = ""
    """/etc/machine-id, which a clone shares."""
    board_id: str = ""
    """The firmware's UUID, which only root can read, or the device tree's serial number."""
    mac_addresses: tuple[str, ...] = ()
    """The permanent addresses of the built-in network adapters, in bus order."""

    @classmethod
    def detect(cls, root: Path = Path("/")) -> Self:
        """Read the identifiers below `root`, omitting those that change when a container is re-created."""
        if "KUBERNETES_SERVICE_HOST" in os.environ:
            return cls()  # A pod may be scheduled on any node.
        if any((root / marker).exists() for marker in _CONTAINER_MARKERS):
            return cls(board_id=_read_board_id(root))
        return cls(_read_value(root / "etc/machine-id"), _read_board_id(root), _read_mac_addresses(root))

    def is_same_hardware(self, other: HostIdentifiers) -> bool:
        """Return False only if the most reliable identifier that both have differs."""
        if self.board_id and other.board_id:
            return self.board_id == other.board_id
        if self.mac_addresses and other.mac_addresses:
            return not set(self.mac_addresses).isdisjoint(other.mac_addresses)
        return not self.installation_id or other.installation_id in ("", self.installation_id)


def _read_value(path: Path) -> str:
    try:
        return path.read_text(errors="replace").strip("\0\n ").lower()
    except OSError:
        return ""


def _read_board_id(root: Path) -> str:
    uuid = _read_value(root / "sys/class/dmi/id/product_uuid")
    if uuid.strip("0f-") and uuid not in _PLACEHOLDER_UUIDS:
        return uuid
    return _read_value(root / "sys/firmware/devicetree/base/serial-number")


def _read_mac_addresses(root: Path) -> tuple[str, ...]:
    """Skip virtual interfaces (bridges, veth, VPNs), USB adapters, and addresses assigned by software."""
    interfaces = [path.parent.resolve() for path in (root / "sys/class/net").glob("*/device")]
    addresses = (
        _read_value(interface / "address")
        if _read_value(interface / "addr_assign_type") == _NET_ADDR_PERM
        else _query_permanent_address(interface.name)
        for interface in sorted(interfaces)
        if not any(part.startswith("usb") for part in interface.parts)
    )
    return tuple(address for address in addresses if address.strip("0:"))


def _query_permanent_address(interface_name: str) -> str:
    """Ask the kernel for the address that bonding or randomization replaced, like `ethtool -P`."""
    header = struct.pack("II", _ETHTOOL_GPERMADDR, _MAX_ADDRESS_BYTES)
    response = array("B", header + bytes(_MAX_ADDRESS_BYTES))
    request = struct.pack("16sP16x", os.fsencode(interface_name), response.buffer_info()[0])
    try:
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as handle:
            fcntl.ioctl(handle, _SIOCETHTOOL, request)
    except OSError:
        return ""
    _, size_bytes = struct.unpack_from("II", response)
    return response.tobytes()[len(header) :][:size_bytes].hex(":")
