"""fsspec: registered file systems, and files in memory."""

from surefeed._base.integrations import Integration


class Support(Integration):
    whole_tables = ("fsspec.registry:_registry", "fsspec.implementations.memory:store")
