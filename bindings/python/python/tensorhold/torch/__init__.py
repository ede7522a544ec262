"""Modules over a store's tables, and the optimiser that steps the store.

This is plain Python over memory that NumPy and PyTorch share, so any version of PyTorch will do.
"""

from tensorhold.torch._collection import EmbeddingBagCollection
from tensorhold.torch._modules import Embedding, EmbeddingBag
from tensorhold.torch._optimizer import StoreOptimizer
from tensorhold.torch._ranks import Ranks

__all__ = ["Embedding", "EmbeddingBag", "EmbeddingBagCollection", "Ranks", "StoreOptimizer"]
