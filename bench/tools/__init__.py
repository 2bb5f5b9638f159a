"""casckpt and its peers behind one interface, each peer at its best lossless settings.

Peers are imported where they are used, so that one that is missing fails alone.
"""

from bench.tools.base import THREADS, Tool
from bench.tools.checkpointers import Dcp, DcpStaged, Orbax, Safetensors, TorchSave
from bench.tools.compressors import Fireworks, Moonclip, Zipnn, ZipnnDelta
from bench.tools.ours import Casckpt, CasckptCompact

__all__ = [
    "THREADS",
    "TOOLS",
    "Casckpt",
    "CasckptCompact",
    "Dcp",
    "Fireworks",
    "Safetensors",
    "Tool",
    "TorchSave",
]

PEERS = (
    *(TorchSave, Safetensors, Dcp, DcpStaged, Orbax),
    *(Moonclip, Zipnn, ZipnnDelta, Fireworks),
)
TOOLS: dict[str, type[Tool]] = {tool.name: tool for tool in (Casckpt, CasckptCompact, *PEERS)}
