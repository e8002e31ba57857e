import re
from pathlib import Path

from setuptools import find_packages, setup

HERE = Path(__file__).parent
VERSION = re.findall(r'__version__ = "(.+)"', (HERE / "tfrobust/__init__.py").read_text("utf-8"))[0]
EXPORT = ["onnx>=1.24", "onnxruntime>=1.32", "tf2onnx>=1.18"]

setup(
    name="tfrobust",
    version=VERSION,
    description="Adversarially robust classifiers from few labels, in TensorFlow and Keras",
    long_description=(HERE / "README.md").read_text("utf-8"),
    long_description_content_type="text/markdown",
    packages=find_packages(include=["tfrobust", "tfrobust.*"]),
    package_data={"tfrobust": ["py.typed", "__init__.pyi", "cli/flags.json", "reporting/*.html"]},
    python_requires=">=3.11",
    install_requires=[
        "absl-py>=2.1",
        "confusable-homoglyphs>=3.3",
        "filelock>=3.12",
        "h5py>=3.11",
        "huggingface_hub>=1.0",
        "importlib_resources>=6.1",  # TFDS imports it without declaring it.
        "jinja2>=3.1",
        "joblib>=1.5",
        "keras>=3.16,<3.17",  # RobustModel overrides one private method.
        "keras-tuner>=1.4.8,<2",
        "lazy_loader>=0.4",
        "matplotlib>=3.9",
        "numpy>=2.1",
        "pandas>=3.0",
        "pillow>=11.3",
        "regex>=2024.11",
        "safetensors>=0.5",
        "scikit-learn>=1.6",
        "scipy>=1.15",
        "tensorboard>=2.22",
        "tensorflow>=2.22,<3",
        "tensorflow-datasets>=4.9.10",
        "tqdm>=4.66",
    ],
    extras_require={
        "cuda": ["tensorflow[and-cuda]"],
        "test": [
            "lightgbm",
            "tf_keras",
            "xgboost-cpu; sys_platform != 'darwin'",
            "hypothesis",
            "openpyxl",
            "playwright",
            "pyarrow",
            "pytest",
            "pytest-xdist",
            *EXPORT,
        ],
        "export": EXPORT,
        "torch": ["torch>=2.6"],
        "lint": ["import-linter", "mypy", "ruff"],
        "benchmarks": ["adversarial-robustness-toolbox", "pyautoattack", "torch", "transformers"],
    },
    entry_points={"console_scripts": ["tfrobust = tfrobust.cli:main"]},
    # BUILD and build/ are one name on macOS and Windows.
    options={"build": {"build_base": ".build"}},
)
