"""Stand-ins that let the real verl, vLLM and SGLang run without a GPU, for the quickstart and `nvfp4 diagnose`.

An ordinary run on a GPU loads none of them.
"""
