"""DTensors and FSDP2, which older versions of torch keep elsewhere or lack."""

import pytest

from tests.helpers.versions import version_of

if version_of("torch") >= (2, 5):
    from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
else:
    from torch.distributed._tensor import DTensor, Replicate, Shard, distribute_tensor

__all__ = ["DTensor", "Replicate", "Shard", "distribute_tensor", "require_fsdp2"]


def require_fsdp2():
    if version_of("torch") < (2, 6):
        pytest.skip("needs FSDP2")
