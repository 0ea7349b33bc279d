"""Targets for rules_python.

TensorFlow and the other third-party packages come from the interpreter. Activate an environment
that has them, and pass these flags:

    --extra_toolchains=@rules_python//python/runtime_env_toolchains:all --test_env=PATH
    --@rules_python//python/config_settings:bootstrap_impl=script
"""

load("@rules_python//python:py_binary.bzl", "py_binary")
load("@rules_python//python:py_library.bzl", "py_library")
load("@rules_python//python:py_test.bzl", "py_test")

package(default_visibility = ["//visibility:public"])

licenses(["notice"])

exports_files(["LICENSE"])

# No target is named like a folder: Bazel would take it for the files inside.
py_library(
    name = "tfdist_values_lib",
    srcs = glob(["tfdist_values/**/*.py"]),
    data = ["tfdist_values/py.typed"],
    imports = ["."],
)

py_library(
    name = "strategies_lib",
    srcs = glob(["strategies/**/*.py"]),
    data = ["strategies/py.typed"],
    imports = ["."],
    deps = [":tfdist_values_lib"],
)

py_binary(
    name = "tfdist",
    srcs = ["strategies/cli/__main__.py"],
    main = "strategies/cli/__main__.py",
    deps = [":strategies_lib"],
)

[
    py_binary(
        name = script.removesuffix(".py").replace("/", "_"),
        srcs = [script],
        main = script,
        deps = [":script_modules"],
    )
    for script in glob(
        [
            "benchmarks/*.py",
            "examples/*.py",
        ],
        allow_empty = True,
    )
]

# Scripts may import their neighbours.
py_library(
    name = "script_modules",
    srcs = glob(
        [
            "benchmarks/**/*.py",
            "examples/**/*.py",
        ],
        allow_empty = True,
    ),
    deps = [":strategies_lib"],
)

py_library(
    name = "testing_lib",
    testonly = True,
    srcs = glob(
        ["tests/**/*.py"],
        exclude = ["tests/**/test_*.py"],
    ),
    data = [
        "BUILD",
        "LICENSE",
        "pyproject.toml",
        "setup.py",
    ] + glob(
        [
            "*.md",
            "docs/**",
            "examples/*.yaml",
            "tests/data/**",
        ],
        allow_empty = True,
    ),
    imports = ["tests"],
    deps = [":script_modules"],
)

# Through pytest, because conftest.py sets up the virtual devices.
[
    py_test(
        name = test.removesuffix(".py").replace("/", "_"),
        size = "large",
        srcs = [test],
        args = [test],
        main_module = "pytest",
        deps = [":testing_lib"],
    )
    for test in glob(["tests/**/test_*.py"])
]
