"""`tfrobust export`, for `bazel run` or a checkout."""

from tfrobust import cli

if __name__ == "__main__":
    cli.main("export")
