from tests.worker.models.conftest import one_thread_for_each_rank

__all__ = ["one_thread_for_each_rank"]
