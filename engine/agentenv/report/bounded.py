"""Streaming summaries that use a fixed amount of memory for any number of records."""

from collections import Counter
from collections.abc import Hashable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

_MAX_BINS = 240
_RETAINED_KEY_COUNT = 2000
FloatArray = NDArray[np.float64]
# The fields of a bin. It is a list, because it is updated for every record.
_COUNT, _X_SUM, _Y_SUM, _Y_MIN, _Y_MAX = range(5)


class BinStatistics(NamedTuple):
    """Arrays with one element for each non-empty bin of a series, in order of x."""

    sample_count: FloatArray
    x_mean: FloatArray
    y_mean: FloatArray
    y_min: FloatArray
    y_max: FloatArray


class BinnedSeries:
    """(x, y) points, aggregated into bins whose width doubles whenever there are too many.

    A spike is preserved in its bin's `y_min` or `y_max`.
    """

    def __init__(self, bin_width: float = 0.001) -> None:
        self._bin_width = bin_width
        self._bins: dict[float, list[float]] = {}

    def __bool__(self) -> bool:
        return bool(self._bins)

    def add_point(self, x_value: float, y_value: float) -> None:
        index = x_value // self._bin_width
        if current_bin := self._bins.get(index):
            current_bin[_COUNT] += 1
            current_bin[_X_SUM] += x_value
            current_bin[_Y_SUM] += y_value
            if y_value < current_bin[_Y_MIN]:
                current_bin[_Y_MIN] = y_value
            elif y_value > current_bin[_Y_MAX]:
                current_bin[_Y_MAX] = y_value
            return
        self._bins[index] = [1, x_value, y_value, y_value, y_value]
        while len(self._bins) > _MAX_BINS:
            self._double_bin_width()

    def _double_bin_width(self) -> None:
        narrow_bins, self._bins = self._bins, {}
        self._bin_width *= 2
        for index, narrow_bin in narrow_bins.items():
            if wide_bin := self._bins.get(index // 2):
                for column in (_COUNT, _X_SUM, _Y_SUM):
                    wide_bin[column] += narrow_bin[column]
                wide_bin[_Y_MIN] = min(wide_bin[_Y_MIN], narrow_bin[_Y_MIN])
                wide_bin[_Y_MAX] = max(wide_bin[_Y_MAX], narrow_bin[_Y_MAX])
            else:
                self._bins[index // 2] = narrow_bin

    def get_bins(self) -> BinStatistics:
        rows = [self._bins[index] for index in sorted(self._bins)]
        count, x_sum, y_sum, y_min, y_max = np.array(rows, dtype=float).reshape(-1, 5).T
        return BinStatistics(count, x_sum / count, y_sum / count, y_min, y_max)


class BoundedCounter[Key: Hashable]:
    """A counter that evicts rare keys when it has too many. Its counts are then lower bounds."""

    def __init__(self) -> None:
        self.counts: Counter[Key] = Counter()
        self.total = 0
        self.is_exact = True

    def count_key(self, key: Key) -> None:
        self.total += 1
        self.counts[key] += 1
        self._evict_rare_keys()

    def merge_counts(self, other: BoundedCounter[Key]) -> None:
        self.total += other.total
        self.counts.update(other.counts)
        self.is_exact &= other.is_exact
        self._evict_rare_keys()

    def _evict_rare_keys(self) -> None:
        if len(self.counts) > 2 * _RETAINED_KEY_COUNT:
            self.counts = Counter(dict(self.counts.most_common(_RETAINED_KEY_COUNT)))
            self.is_exact = False
