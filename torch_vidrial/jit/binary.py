"""A compiled kernel, and what it says about itself."""

import functools
import json
import re
from dataclasses import dataclass
from typing import Any

_FACTS_START = b'{"vidrial_facts":'


@dataclass(frozen=True)
class Binary:
    name: str
    cubin: bytes  # or, for the emulator, a shared library
    log: str

    @functools.cached_property
    def facts(self) -> dict[str, Any]:
        """The JSON that vidrial/core/entry.cuh wrote while compiling."""
        start = self.cubin.index(_FACTS_START)
        facts: dict[str, Any] = json.loads(self.cubin[start : self.cubin.index(b"\0", start)])
        return facts

    def _reported(self, pattern: str) -> int:
        return max(map(int, re.findall(pattern, self.log)), default=0)

    @property
    def registers(self) -> int:
        """Per thread, at launch. Warpgroups may then trade them."""
        return self._reported(r"Used (\d+) registers")

    @property
    def local_bytes(self) -> int:
        """Spilled registers, and arrays that did not stay in registers."""
        return self._reported(r"(\d+) bytes (?:stack frame|spill stores)")

    @property
    def slowdowns(self) -> list[str]:
        """Local memory, serialised WGMMA and ignored register trades. A good config has none."""
        found = [line.strip() for line in self.log.splitlines() if re.search(r"C75\d\d", line)]
        return found + [f"{self.local_bytes} bytes of local memory"] * (self.local_bytes > 0)

    def resources(self) -> str:
        return (
            f"{self.facts['threads']} threads, {self.registers} registers a thread at launch, "
            f"{self.facts['shared_bytes']:,} bytes of shared memory, "
            f"{self.local_bytes} bytes spilled"
        )
