"""Lets `bazel test` run a test file under pytest."""

import sys

import pytest

if __name__ == "__main__":
    sys.exit(pytest.main(["-p", "no:cacheprovider", "--numprocesses=0", *sys.argv[1:]]))
