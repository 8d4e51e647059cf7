"""Kernels for Pallas's Mosaic GPU back end. Only those that build on `product` need Hopper's instructions."""
