"""Analyses a farm of dumps into Parquet tables."""
