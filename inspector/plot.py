"""Plots of the frames that a Dump gives. Each returns a matplotlib Figure and takes `ax=`."""

from inspector.views.bars import bars

__all__ = ["bars"]
