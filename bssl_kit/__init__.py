"""What is built on bssl_ref and is not in the paper. Import the module that you need.

Only the names in an `__all__` are public. The oracle's are in `bssl_kit.oracle`.
"""
