"""Gin: its bindings."""

from surefeed._base.integrations import Integration


class Support(Integration):
    whole_tables = ("gin.config:_CONFIG",)
