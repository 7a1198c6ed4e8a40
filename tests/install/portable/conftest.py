from net.conftest import hosts, namespaces

__all__ = ["hosts", "namespaces"]
