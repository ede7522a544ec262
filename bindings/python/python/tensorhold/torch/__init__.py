"""PyTorch modules backed by a store's tables, which PyTorch's own optimisers and tools can train.

This package is plain Python over memory that NumPy and PyTorch share, so it is not compiled against
any version of PyTorch. Importing it adds hooks to ``torch.optim`` and to
``DistributedDataParallel``. The hooks affect only the optimisers and models that have a table.
"""

from tensorhold.torch import _distributed, _stock
from tensorhold.torch._collection import EmbeddingBagCollection
from tensorhold.torch._convert import convert
from tensorhold.torch._dense import dense_state_dict, migrate_optimizer_state, publish_dense
from tensorhold.torch._modules import Embedding, EmbeddingBag
from tensorhold.torch._optimizer import StoreOptimizer
from tensorhold.torch._pinned import pinned
from tensorhold.torch._plain import to_torch
from tensorhold.torch._ranks import Ranks

__all__ = [
    "Embedding",
    "EmbeddingBag",
    "EmbeddingBagCollection",
    "Ranks",
    "StoreOptimizer",
    "convert",
    "dense_state_dict",
    "migrate_optimizer_state",
    "pinned",
    "publish_dense",
    "to_torch",
]

_stock.install()
_distributed.install()
