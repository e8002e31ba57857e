# The Python packages come from the environment: put a virtual environment that has them first on PATH.

py_library(
    name = "library",
    srcs = glob(["tfrobust/**/*.py"]),
    data = [
        "tfrobust/__init__.pyi",
        "tfrobust/cli/flags.json",
        "tfrobust/reporting/labeling.html",
        "tfrobust/reporting/report.html",
    ],
    imports = ["."],
    visibility = ["//visibility:public"],
)

py_library(
    name = "papers",
    srcs = ["scripts/papers.py"],
    data = glob(["flags/**"]),
    imports = ["scripts"],
    deps = [":library"],
)

[
    py_binary(
        name = script[len("scripts/"):-len(".py")],
        srcs = [script],
        legacy_create_init = False,
        deps = [":papers"],
    )
    for script in glob(
        ["scripts/*.py"],
        exclude = ["scripts/papers.py"],
    )
]

[
    py_test(
        name = test[len("tests/"):-len(".py")].replace("/", "_"),
        size = "large",
        srcs = [
            "tests/conftest.py",
            "tests/pytest_main.py",
            test,
        ],
        args = [test],
        data = glob([
            "*.md",
            "benchmarks/*.py",
            "docs/*",
            "flags/**",
            "scripts/*.py",
            "tests/fixtures/*",
        ]) + ["pyproject.toml"],
        legacy_create_init = False,
        main = "tests/pytest_main.py",
        deps = [":library"],
    )
    for test in glob(["tests/**/test_*.py"])
]
