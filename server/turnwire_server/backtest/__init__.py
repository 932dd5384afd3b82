"""Judges stored calls by the rules of a draft, with the code of the live gate."""
