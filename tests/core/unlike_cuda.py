"""Devices as third parties write them, with only the counters that their runtimes have."""

import kvbudget
from kvbudget import AllocatorStats, GiB
from kvbudget_fake import FakeDevice


class UsedAndFree:
    """One pool with no cache, and no counter but what is in use, as Neuron's is."""

    def __init__(self, total=32 * GiB):
        self.total, self.live, self.peak = total, {}, 0

    @property
    def used(self):
        return sum(self.live.values())

    def mem_get_info(self):
        return self.total - self.used, self.total

    def allocate(self, nbytes):
        if self.used + nbytes > self.total:
            raise kvbudget.DeviceOutOfMemoryError("exhausted")
        self.live[handle := object()] = nbytes
        self.peak = max(self.peak, self.used)
        return handle

    def release(self, handle):
        del self.live[handle]


class LastingPeak(UsedAndFree):
    """XLA's: a peak that nothing resets, and none of reserved memory."""

    def allocator_stats(self):
        used = self.used
        return AllocatorStats(
            allocated_bytes=used, reserved_bytes=used, peak_allocated_bytes=self.peak
        )


class IdleReset(LastingPeak):
    def reset_peaks(self):
        pass


class ResettablePeak(LastingPeak):
    def reset_peaks(self):
        self.peak = self.used


class PeakResetToZero(LastingPeak):
    """MLX's."""

    def reset_peaks(self):
        self.peak = 0

    def allocator_stats(self):
        peak, used = max(self.peak, self.used), self.used
        return AllocatorStats(allocated_bytes=used, reserved_bytes=used, peak_allocated_bytes=peak)


class CountersOnly(FakeDevice):
    """The fake as a real card is seen: through its counters, with no word of each call."""

    def declared_capabilities(self):
        return ()
