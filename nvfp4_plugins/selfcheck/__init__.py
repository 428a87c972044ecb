"""Checks kernels on the user's own GPU: ours for `nvfp4 doctor`, and a vendor's before any of their results is used.

A check returns what is wrong in a few words, or None.
"""
