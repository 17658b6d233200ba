"""The RESP front: as much of Redis's protocol as LMCache's clients use."""

from kvferry.fronts.resp.front import Front

__all__ = ["Front"]
