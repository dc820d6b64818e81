"""Figures and self-contained HTML pages, made from Polars frames."""
