"""Data-parallel training whose result depends on neither the ranks nor their deaths."""

from allfold.torch._elastic.trainer import ElasticTrainer

__all__ = ["ElasticTrainer"]
