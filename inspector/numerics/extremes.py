"""The worst elements of a scan, from another look at the few blocks that can hold them."""

import math

import torch

from inspector.numerics.metrics import Scan


def worst_places(scan: Scan, count: int, relative: bool) -> list[int]:
    """Flat indices, worst first. A mismatch of NaN or Inf is worse than any number; equal elements are not listed."""
    peaks = scan.rel_peaks if relative else scan.abs_peaks
    ranked = sorted(range(len(peaks)), key=lambda index: (index not in scan.broken_blocks, -peaks[index]))
    found: list[tuple[bool, float, int]] = []
    for index in ranked[:count]:
        if not peaks[index] and index not in scan.broken_blocks:
            break
        block, first = scan.blocks.widened(index), index * scan.blocks.length
        errors = block.error.div_(block.size) if relative else block.error
        if scan.nonfinite:
            errors.masked_fill_(~(block.actual.isfinite() & block.expected.isfinite()), 0)
        if index in scan.broken_blocks:
            broken = scan.closeness.nonfinite_mismatches(block.actual, block.expected).nonzero().flatten()
            found += [(True, math.inf, first + place) for place in broken[:count].tolist()]
        top = errors.nan_to_num_(0, math.inf).topk(min(count, len(errors)))
        found += [
            (False, error, first + place) for error, place in zip(*map(torch.Tensor.tolist, top), strict=True) if error
        ]
    return [place for _, _, place in sorted(found, key=lambda item: (not item[0], -item[1], item[2]))[:count]]


def needed_rtol(scan: Scan) -> float:
    """The smallest rtol under which, with the scan's atol, no finite pair is a mismatch."""
    needed = 0.0
    for index in sorted(range(len(scan.rel_peaks)), key=lambda index: -scan.rel_peaks[index]):
        if scan.rel_peaks[index] <= needed:
            break
        if scan.abs_peaks[index] > scan.closeness.atol:
            block = scan.blocks.widened(index)
            ratios = scan.closeness.needed_rtol(block.error, block.size)
            needed = max(needed, float(ratios.masked_fill_(~block.error.isfinite(), 0).amax()))
    return needed
