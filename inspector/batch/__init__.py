"""Analyses a farm of dumps into tables."""
