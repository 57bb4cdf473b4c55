"""Where downloads are kept."""

from amdinfer_worker.loading.cache import cache_folder

__all__ = ["cache_folder"]
