from ipaddress import ip_address

from anyruntime._channel import egress
from anyruntime._channel.sockets import HarnessSocket

PUBLIC = "93.184.216.34"


class Internet:
    """Stands in for DNS and for public addresses. Every call goes to loopback."""

    def __init__(self, monkeypatch):
        self.names, self.ports = {}, {}
        self.looked_up, self.dialled = [], []
        self._dial = HarnessSocket.dial
        for name in ("http_proxy", "https_proxy", "no_proxy"):
            monkeypatch.delenv(name, raising=False)
            monkeypatch.delenv(name.upper(), raising=False)
        monkeypatch.setattr(egress, "resolve", self.resolve)
        monkeypatch.setattr(HarnessSocket, "dial", self.dial)

    async def dial(self, address, port):
        self.dialled.append(address)
        return await self._dial("127.0.0.1", self.ports.get(port, port))

    async def resolve(self, name):
        self.looked_up.append(name)
        if not (addresses := self.names.get(name, [PUBLIC])):
            raise OSError
        return [ip_address(address) for address in addresses]
