"""Predicts cloud costs with the placement rules that the jobs use."""
