"""A VLAN interface for the peer, whose kernel may have none. It is a tap, whose frames are tagged on their way.

Usage: vlan.py LOWER ID   makes the interface LOWER.ID, and prints a line once it is there
"""

import fcntl
import os
import select
import socket
import struct
import sys

TUNSETIFF, IFF_TAP, IFF_NO_PI, IFF_VNET_HDR = 0x400454CA, 0x2, 0x1000, 0x4000
SOL_PACKET, PACKET_AUXDATA, PACKET_VNET_HDR = 263, 8, 15
ETH_P_ALL, ETH_P_8021Q, SO_RCVBUFFORCE = 0x3, 0x8100, 33
# Each frame comes after a virtio_net_hdr, which lets the guest's uncut frames through as they are.
TAG_OFFSET = 10 + 12
MAX_FRAME = 1 << 17


def relay(lower: str, vlan: int) -> None:
    tap = os.open("/dev/net/tun", os.O_RDWR)
    request = struct.pack("16sH22x", f"{lower}.{vlan}".encode(), IFF_TAP | IFF_NO_PI | IFF_VNET_HDR)
    fcntl.ioctl(tap, TUNSETIFF, request)
    wire = socket.socket(socket.AF_PACKET, socket.SOCK_RAW)
    wire.setsockopt(SOL_PACKET, PACKET_AUXDATA, 1)
    wire.setsockopt(SOL_PACKET, PACKET_VNET_HDR, 1)
    wire.setsockopt(socket.SOL_SOCKET, SO_RCVBUFFORCE, 16 << 20)
    wire.bind((lower, ETH_P_ALL))
    print("ready", flush=True)
    while True:
        ready = select.select([tap, wire.fileno()], [], [])[0]
        if tap in ready:
            frame = os.read(tap, MAX_FRAME)
            wire.send(frame[:TAG_OFFSET] + struct.pack("!HH", ETH_P_8021Q, vlan) + frame[TAG_OFFSET:])
        if wire.fileno() in ready:
            # The kernel has moved the tag to the tpacket_auxdata. An untagged frame shows 0 there.
            frame, [(_, _, auxiliary)], _, _ = wire.recvmsg(MAX_FRAME, socket.CMSG_SPACE(20))
            if struct.unpack("16xH2x", auxiliary)[0] & 0xFFF == vlan:
                os.write(tap, frame)


if __name__ == "__main__":
    relay(sys.argv[1], int(sys.argv[2]))
