"""Bytes to rows: folders, files and the Hub; types and scales."""
