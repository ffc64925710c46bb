"""Analysis of results: statistics over seeds, reports, tables, plots, GIFs and ONNX export."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach(__name__, submodules=["plots", "tables"])
