"""Stand-ins that let the real frameworks and engines run without a GPU or their compiled libraries.

An ordinary run on a GPU loads none of them.
"""
