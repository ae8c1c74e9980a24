from tests.backends.fixtures import cleanup, device, vendor

__all__ = ["cleanup", "device", "vendor"]
